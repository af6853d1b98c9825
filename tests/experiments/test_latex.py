"""table.tex has readable names, and the best of each column in bold."""

import pytest

from scope_flwr.experiments.latex import escaped
from scope_flwr.experiments.row_names import with_readable_names
from scope_flwr.experiments.study import expand_study
from tests.experiments.test_fair_tables import summary_of


def names(caption="", **given):
    rows = [{"label": row.label, "settings": row.varied} for row in expand_study(given).rows]
    summary = with_readable_names({"rows": rows, "caption": caption})
    return [row["label"] for row in summary["rows"]] + [summary["caption"]] * bool(caption)


def test_names_are_put_into_words_and_a_variants_own_is_kept():
    assert names(method="fedavg") == ["FedAvg"]
    assert names(lr="0.1,0.2", method="lora,scope")[0] == "LoRA, learning rate = 0.1"
    assert names(site_centring=[True, False]) == ["site centring on", "site centring off"]
    variants = {"my_own, comm=9": {"comm": [1, 2]}, "scope": {}}
    own = ["my_own, comm=9, rounds = 1", "my_own, comm=9, rounds = 2", "scope"]
    assert names(variants=variants) == own


def test_names_stay_apart_and_the_caption_uses_them():
    twins = ["model = best.pt (row 1)", "model = best.pt (row 2)"]
    assert names(model=["/a/best.pt", "/b/best.pt"]) == twins
    caption = "These count with their last round: comm=1; comm=10. More."
    assert names(caption, comm=[1, 10])[-1].endswith(": rounds = 1; rounds = 10. More.")


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        (r"R&D_1 \input{x} 5%", r"R\&D\_1 \textbackslash{}input\{x\} 5\%"),
        ("[a|b]\n\n--c", r"{[}a\textbar{}b]  -{}-c"),
        ("λ – 1", r"$\lambda$ -- 1"),
    ],
)
def test_a_users_text_stays_text(text, safe):
    assert escaped(text) == safe


def latex(tiny, folder, scores, *words):
    def result(job):
        return {"test_accuracy": scores[job.row][job.settings.test_domain][job.settings.seed]}

    summary_of(tiny, folder, result, *words)
    return (folder / "table.tex").read_text()


def test_ties_are_all_bold_and_a_cell_that_lacks_runs_is_not(tiny, tmp_path):
    scores = [
        {"blue": (0.8, 0.8), "red": (0.5, 0.5)},
        {"blue": (0.8002, 0.8002), "red": (0.4, 0.4)},
        {"blue": (0.7, 0.7), "red": (0.99, None)},
    ]
    text = latex(tiny, tmp_path, scores, "test_domain=red,blue", "seeds=0,1", "comm=1,2,3")
    rows = [line.replace(r" $\pm$ 0.0", "") for line in text.splitlines() if "rounds =" in line]
    assert rows == [
        r"rounds = 1 & \textbf{80.0} & \textbf{50.0} & \textbf{65.0} & \textbf{50.0} \\",
        r"rounds = 2 & \textbf{80.0} & 40.0 & 60.0 & 40.0 \\",
        r"rounds = 3 & 70.0 & 99.0 (1/2 runs) & 84.5 (3/4 runs) & 70.0 (3/4 runs) \\",
    ]
    assert "in bold, among the cells that have all their runs." in text


def test_a_difference_and_a_lone_row_are_never_bold(tiny, tmp_path):
    scores = [{"grey": (0.6, 0.7)}, {"grey": (0.5, 0.5)}]
    text = latex(tiny, tmp_path / "two", scores, "seeds=0,1", "comm=1,2")
    assert text.count(r"\textbf") == 1 and r"\textbf{65.0} $\pm$ 5.0 & -- \\" in text
    assert "& $-$15.0 ($-$78.5 to +48.5)" in text
    text = latex(tiny, tmp_path / "one", scores)
    assert r"SCOPE & 60.0 \\" in text and "bold" not in text
