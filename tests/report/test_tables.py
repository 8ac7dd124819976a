"""Regression tables, and the text and HTML displays of results."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from markdown_it import MarkdownIt

import jaxbin as jb
from tests.support.reference_values import load_births

FORMULA = "low ~ lwt + smoke * C(race)"
SPECIAL_CHARACTER_STRINGS = [
    "<script>alert(1)</script>",
    "a|b & c &amp; d",
    "*b* _i_ __init__ ~~s~~ `c`",
    "[x](https://example.org) ![i](j) www.example.org",
    r"$\frac{1}{$ 100% #1 ^ ~ \\ \input{x}",
    "[5] -- 'é' \"β²\" ≥ 3",
    "*",
    "1. > - one",
]


class ParsedHtml(HTMLParser):
    """The tag names, text and table rows of an HTML string."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.text, self.in_cell = set(), [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


def parse_markdown(table):
    return ParsedHtml(MarkdownIt().enable(["table", "strikethrough"]).render(table.to_markdown()))


def parse_rows(table):
    """Return each row's cells by label. An unlabeled row has the key `under <previous label>`."""
    cells_by_label, previous = {}, None
    for label, *cells in parse_markdown(table).rows[1:]:
        cells_by_label[label or f"under {previous}"], previous = cells, label
    return cells_by_label


@pytest.fixture(scope="module")
def births():
    return load_births()


@pytest.fixture(scope="module")
def fits(births):
    links = (jb.fit(FORMULA, births, link=link) for link in ("logit", "probit"))
    return [jb.fit_lpm(FORMULA, births), *links]


@pytest.fixture
def special_character_table(survey):
    """Return a function that builds a table with `text` in every user-supplied string."""
    data = survey.assign(level=np.resize(["!", *SPECIAL_CHARACTER_STRINGS], len(survey)))
    fit = jb.fit("y ~ x + level", data)
    labels = {f"level[T.{text}]": text for text in SPECIAL_CHARACTER_STRINGS}
    return lambda text: jb.table({text: fit}, labels=labels, caption=text, notes=text)


@pytest.fixture
def degenerate_data(survey):
    data = survey.assign(twice=2 * survey.x, y=survey.y.where(survey.group != "c", 1), z=1.0)
    data.loc[:2, "x"] = np.nan
    return "y ~ x + twice + group", data


def test_cell_values_match_statsmodels(fits, births):
    ols = smf.ols(FORMULA, births).fit(cov_type="HC1")
    logit, probit = (model(FORMULA, births).fit(disp=0) for model in (smf.logit, smf.probit))
    cells_by_label = parse_rows(jb.table(fits))
    for term in fits[0].terms:
        for j, reference_fit in enumerate([ols, logit, probit]):
            stars = "*" * sum(reference_fit.pvalues[term] < p for p in (0.05, 0.01, 0.001))
            assert (
                cells_by_label[term][j] == f"{reference_fit.params[term]:z.3f}{stars}"
                or reference_fit.bse[term] < 1e-3
            )
            assert float(cells_by_label[f"under {term}"][j][1:-1]) == pytest.approx(
                reference_fit.bse[term], abs=5e-4
            )
    assert cells_by_label["R²"] == [f"{ols.rsquared:.3f}", "", ""]
    assert cells_by_label["Residual std. error"] == [f"{ols.scale**0.5:.3f}", "", ""]
    assert cells_by_label["McFadden's R²"] == [
        "",
        f"{logit.prsquared:.3f}",
        f"{probit.prsquared:.3f}",
    ]
    assert cells_by_label["LR χ²"] == ["", f"{logit.llr:.2f}", f"{probit.llr:.2f}"]
    assert cells_by_label["p-value"][1] == f"{logit.llr_pvalue:.3f}"
    assert cells_by_label["Degrees of freedom"] == ["", "6", "6"]


def test_wide_and_tight_layouts_have_the_same_values(fits):
    tight, wide = (parse_rows(jb.table(fits, layout=layout)) for layout in ("tight", "wide"))
    assert wide["smoke"][::2] == tight["smoke"]
    assert wide["smoke"][1::2] == tight["under smoke"]
    assert wide["AIC"][::2] == tight["AIC"]


def test_only_logit_columns_are_exponentiated(fits):
    table = jb.table(fits, exponentiate=True, intervals=True, stars=False, level=0.9)
    cells_by_label, (_, logit, probit) = (
        parse_rows(table),
        (fit.tidy(0.9).set_index("term") for fit in fits),
    )
    ratio, low, high = np.exp(logit.loc["smoke", ["estimate", "conf_low", "conf_high"]])
    assert cells_by_label["smoke"][1:] == [f"{ratio:.3f}", f"{probit.estimate['smoke']:.3f}"]
    assert cells_by_label["under smoke"][1] == f"[{low:.3f}, {high:.3f}]"
    assert "(2): Estimates are odds ratios" in str(table)
    error = parse_rows(jb.table(fits[1], exponentiate=True))["under smoke"]
    assert error == [f"({ratio * logit.std_error['smoke']:.3f})"]


def test_effects_table_compares_links(fits):
    cells_by_label = parse_rows(jb.table(fits, effects=True, stars=False))
    assert cells_by_label["race: 3 vs 1"] == [
        f"{fit.effects('race').estimate[1]:.3f}" for fit in fits
    ]


def test_variable_label_applies_to_levels_and_interactions(fits):
    labels = {"race": "Race", "smoke": "Smokes", "C(race)[T.3]": "Other", "low": "Low weight"}
    table = jb.table(fits, labels=labels, keep=["race", "lwt"], drop="C(race)[T.3]", statistics=[])
    names = [name for name in parse_rows(table) if not name.startswith("under")]
    assert names == ["Race: 2", "Smokes × Race: 2", "Smokes × Other", "lwt"]
    assert "Outcome: Low weight" in str(table)


def test_labels_format_transforms_and_distinguish_outcomes(births):
    formula = "low ~ np.log(lwt) + I(age**2) + C(ftv > 0)"
    fits = jb.fit(formula, births, event=0), jb.fit(formula + " + C(race)", births)
    table = jb.table(*fits, labels={"low": "Low", "lwt": "Weight", "age": "Age"}, drop="race")
    assert {"log(Weight)", "Age²"} <= parse_rows(table).keys()
    assert parse_markdown(table).rows[0][1:] == ["(1) Logit Low = 0", "(2) Logit Low = 1"]
    assert "(2): Not shown: race." in str(table)


def test_small_estimates_keep_significant_digits(births):
    fit = jb.fit("low ~ I(lwt * 453.6) + I(age * 1e9)", births)
    cells_by_label = parse_rows(jb.table(fit, stars=False))
    for term, estimate in fit.coef.items():
        assert float(cells_by_label[term][0]) == pytest.approx(estimate, rel=0.03)
    assert r"\times10^{-11}" in jb.table(fit).to_latex()
    assert parse_rows(jb.table(fit, digits=1, stars=False))[fit.terms[1]] == ["0.0"]


def test_each_model_reports_a_valid_model_test(survey):
    options = [{}, {"cluster": "age"}, {"ridge": 1}, {"firth": True}]
    fits = [jb.fit("y ~ x", survey, **fit_options) for fit_options in options]
    cells_by_label = parse_rows(jb.table(fits, statistics=["test", "clusters", "auc", "tjur"]))
    assert list(map(bool, cells_by_label["LR χ²"])) == [True, False, False, True]
    assert list(map(bool, cells_by_label["Wald χ²"])) == [False, True, False, False]
    assert cells_by_label["Clusters"][1] == str(survey.age.nunique())
    assert cells_by_label["AUC"][0] == f"{fits[0].roc().auc:.3f}"
    assert "*" not in cells_by_label["x"][2]


def test_batch_table_has_a_column_for_a_failed_group(survey):
    fits = jb.fit_by("y ~ x", survey.assign(y=survey.y.where(survey.group != "c")), by="group")
    table = jb.table(fits, stars=False)
    assert parse_markdown(table).rows[0][1:] == ["a Logit", "b Logit", "c Logit"]
    assert parse_rows(table)["x"] == [*(f"{b:.3f}" for b in fits.coef[:2, 1]), ""]
    assert "c: No fit." in str(table)


@pytest.mark.parametrize("text", SPECIAL_CHARACTER_STRINGS)
def test_user_text_is_escaped_in_html_and_markdown(special_character_table, text):
    table, table_tags = special_character_table(text), {"table", "thead", "tbody", "tr", "th", "td"}
    for parsed, extra_tags in (
        (ParsedHtml(table.to_html()), {"div", "sup"}),
        (parse_markdown(table), {"p", "strong"}),
    ):
        assert parsed.tags <= table_tags | extra_tags
        assert {row[0] for row in parsed.rows} >= set(SPECIAL_CHARACTER_STRINGS)
        assert {len(row) for row in parsed.rows} == {2}
        assert parsed.text.count(text) >= 4


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize(
    "preamble",
    [
        "",
        r"\usepackage{booktabs,graphicx}",
        r"\usepackage{longtable}",
        r"\usepackage{booktabs,longtable}",
    ],
)
def test_latex_compiles(special_character_table, fits, degenerate_data, tmp_path, preamble):
    with pytest.warns(jb.SeparationWarning):
        separated = jb.fit(*degenerate_data)
    tables = [
        *map(special_character_table, SPECIAL_CHARACTER_STRINGS),
        jb.table([*fits, separated], layout="wide", intervals=True, caption="W", label="tab:w_1"),
    ]
    body = "\n\\clearpage\n".join(table.to_latex("longtable" in preamble) for table in tables)
    source = rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout.decode(errors="replace")[-1000:]


def test_latex_escapes_special_characters(special_character_table):
    latex = special_character_table("x").to_latex()
    assert r"\$\textbackslash{}frac\{1\}\{\$ 100\% \#1" in latex
    assert "\n{}[5] -{}- " in latex
    assert "\n{}* & " in latex


def test_save_selects_the_format_by_suffix(fits, tmp_path):
    table = jb.table(fits)
    for name, text in (("t.tex", table.to_latex()), ("t.MD", table.to_markdown())):
        table.save(tmp_path / name)
        assert (tmp_path / name).read_text() == text + "\n"
    assert str(table).isascii()
    with pytest.raises(jb.InputError, match=r"'\.tex'"):
        table.save(tmp_path / "t.docx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "long"}, "'tight', 'wide'"),
        ({"keep": "smok"}, "Did you mean 'smoke'"),
        ({"stars": [5]}, "p-values"),
        ({"statistics": ["r2"]}, "not known"),
        ({"labels": ["a"]}, "must map"),
        ({"label": "a}b"}, "LaTeX label"),
        ({"exponentiate": [True]}, "each of 3"),
        ({"exponentiate": True, "effects": True}, "not exponentiated"),
        ({"fits": []}, "from 1 to"),
        ({"fits": [pd.Series([1.0])]}, "Series is not a model"),
    ],
)
def test_invalid_options_raise(fits, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.table(**{"fits": fits} | options)


def test_exponentiating_probit_raises(fits):
    with pytest.raises(jb.InputError, match="Only logit"):
        jb.table(fits[2], exponentiate=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_fits_work_in_maketables(fits):
    table = pytest.importorskip("maketables").ETable(fits).df
    cells = " ".join(map(str, table.to_numpy().ravel()))
    for value in (fits[1].coef["smoke"], fits[2].se["smoke"], fits[0].r_squared, fits[1].loglik):
        assert f"{value:.3f}" in cells
    assert "low" in table.columns[0]


def test_displays_report_dropped_rows_aliasing_and_separation(degenerate_data):
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit(*degenerate_data, vcov="HC1")
    batch = jb.fit_by(*degenerate_data, by="z", vcov="HC1")
    for result, error_description in [
        *(
            (display, "HC1")
            for display in (fit, fit.summary(), jb.table(fit), fit.wald_test("x = 0"))
        ),
        (batch, "HC1"),
        (fit.bootstrap(20, seed=1), "replicates' standard deviations"),
        (fit.roc(), "DeLong"),
        (fit.classification(), ""),
    ]:
        for text in (str(result), ParsedHtml(result._repr_html_()).text):
            text = " ".join(text.split())
            for fragment in ("3 rows dropped", "twice", "Aliased", "Separation", error_description):
                assert fragment in text, (type(result), fragment)


def test_study_display_names_each_covariance_estimator():
    fits = {"<ML>": {}, "Robust": {"vcov": "HC3"}}
    study = jb.study([0, 2], [10, 50], 100, fits=fits, seed=1)
    parsed = ParsedHtml(study._repr_html_())
    assert parsed.rows[-1][4] == f"{study.summary().bias.iloc[-1]:.3f}"
    for fragment in ("<ML>: logit", "robust (HC3)", "separated"):
        assert fragment in parsed.text
        assert fragment in " ".join(str(study).split())


def test_html_displays_inherit_colors_and_escape_markup(survey):
    name = "<img src=x> $a$"
    fit = jb.fit(f"y ~ `{name}`", survey.rename(columns={"x": name}))
    for result in (fit, fit.bootstrap(10, seed=1), fit.joint_test(name)):
        html = result._repr_html_()
        assert "img" not in ParsedHtml(html).tags
        assert name in ParsedHtml(html).text
        assert "mathjax_ignore" in html
        assert set(re.findall(r"(?:color|background):(\w+)", html)) <= {"inherit", "none"}


def test_wide_fit_has_a_short_repr_and_a_truncated_display():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(400, 70))).add_prefix("v")
    fit = jb.fit_lpm("y ~ " + " + ".join(data), data.assign(y=rng.random(400) < 0.5))
    assert len(repr(fit)) < 100
    assert "11 more rows" in str(fit)
    assert "\nv69 " in fit.summary()


def test_own_rows_and_reference_levels():
    data = {"y": [3, 5, 9], "g": ["a", "b", "c"]}
    formulas = "y ~ C(g)", "y ~ 0 + C(g)", "y ~ C(g, contr.treatment('b'))"
    fits = [jb.fit(formula, data, trials=20) for formula in formulas]
    rows = {"<b>Controls": [True, False, None], "Dose": [2, 0.25, "high"], "Sample": "All"}
    table = jb.table(fits, labels={"g": "Group"}, reference=True, rows=rows, drop="Intercept")
    lines = [" ".join(line.split()) for line in str(table).splitlines()]
    assert {"<b>Controls Yes No", "Dose 2 0.250 high", "Sample All All All"} <= set(lines)
    assert [line for line in lines if "ref." in line] == ["Group: a ref.", "Group: b ref."]
    assert "<b>" not in table.to_html()
    with pytest.raises(jb.InputError, match="one for each of the 3 models"):
        jb.table(fits, rows={"Controls": ["No", "Yes"]})


def test_spline_columns_have_readable_labels():
    fit = jb.fit("killed ~ bs(log_dose, df=3)", jb.datasets.beetles(), trials="exposed")
    assert "Dose (spline 3)" in str(jb.table(fit, labels={"log_dose": "Dose"}))


def test_notes_name_only_the_rows_shown():
    data = {"y": [3, 5, 0, 0], "site": ["a", "a", "b", "c"], "x": [0, 1, 0, 1]}
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit("y ~ x + I(2 * x) + site", data, trials=20)
    text = " ".join(str(jb.table(fit, keep="x", labels={"I(2 * x)": "Twice"})).split())
    assert "no finite estimate of 2 coefficients not shown" in text
    assert "not estimated): Twice" in text
