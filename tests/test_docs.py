import json
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest
from jax.experimental.compilation_cache import compilation_cache

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX = ROOT / "notebooks" / "README.md"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = jax.config.jax_compilation_cache_dir
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "__main__"})
    plt.close("all")
    jax.config.update("jax_compilation_cache_dir", cache)  # One page moves it.
    compilation_cache.reset_cache()


@pytest.mark.parametrize("page", [*PAGES, INDEX], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(INDEX.parent.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_indexed_installs_fejax_and_has_clean_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert f"({path.name})" in INDEX.read_text()
    assert re.search(r'find_spec\("fejax"\).*jax\.devices', "".join(cells[0]["source"]), re.S)
    assert "jupyter.widget" not in path.read_text()
    assert all(cell["execution_count"] for cell in cells)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
