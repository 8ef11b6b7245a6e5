from . import blahut_arimoto, critic, vib
from .bounds import MovingAverage, infonce_bound, mine_bound, nwj_bound, smile_bound, split_pairs
from .capacity import Capacity, channel_capacity
from .critic import CriticFit, mine
from .distortion import RateDistortion, rate_distortion
from .divergence import estimate_kl
from .entropy import estimate_entropy
from .estimate import Estimate, UnreliableEstimateWarning
from .mutual import estimate_mutual_information
from .relevance import Bottleneck, bottleneck
from .tables import mutual_information

__all__ = [
    "Bottleneck",
    "Capacity",
    "CriticFit",
    "Estimate",
    "MovingAverage",
    "RateDistortion",
    "UnreliableEstimateWarning",
    "blahut_arimoto",
    "bottleneck",
    "channel_capacity",
    "critic",
    "estimate_entropy",
    "estimate_kl",
    "estimate_mutual_information",
    "infonce_bound",
    "mine",
    "mine_bound",
    "mutual_information",
    "nwj_bound",
    "rate_distortion",
    "smile_bound",
    "split_pairs",
    "vib",
]
