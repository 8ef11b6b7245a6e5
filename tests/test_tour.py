import pytest

from fejax import tour


@pytest.mark.slow
def test_the_tour_fits_the_optimal_weights_and_saves_its_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tour.main()
    rows = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert abs(float(rows["exponentiated_gradient"][1]) - float(rows["optim.minimize"][1])) < 2e-4
    assert rows["gibbs, T = inf"][0] == "3.401"  # log 30
    assert (tmp_path / tour.FIGURE).stat().st_size > 0
