from . import blahut_arimoto, capacity, critic, distortion, relevance, vib
from .bounds import MovingAverage, infonce_bound, mine_bound, nwj_bound, smile_bound, split_pairs
from .capacity import Capacity, channel_capacity
from .critic import CriticFit, mine
from .distortion import RateDistortion, rate_distortion
from .estimators.each_column import ColumnEstimates, estimate_column_information
from .estimators.entropy import estimate_entropy
from .estimators.estimate import Estimate, UnreliableEstimateWarning
from .estimators.kl import estimate_kl
from .estimators.mutual import estimate_mutual_information
from .relevance import Bottleneck, bottleneck
from .tables import mutual_information

__all__ = [
    "Bottleneck",
    "Capacity",
    "ColumnEstimates",
    "CriticFit",
    "Estimate",
    "MovingAverage",
    "RateDistortion",
    "UnreliableEstimateWarning",
    "blahut_arimoto",
    "bottleneck",
    "capacity",
    "channel_capacity",
    "critic",
    "distortion",
    "estimate_column_information",
    "estimate_entropy",
    "estimate_kl",
    "estimate_mutual_information",
    "infonce_bound",
    "mine",
    "mine_bound",
    "mutual_information",
    "nwj_bound",
    "rate_distortion",
    "relevance",
    "smile_bound",
    "split_pairs",
    "vib",
]
