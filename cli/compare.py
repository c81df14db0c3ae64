"""`pagedmoe compare`: a report on which platform is faster and cheaper."""

import textwrap
from pathlib import Path

import jax
from absl import flags

from ..common.errors import UserError
from ..common.places import local_path
from ..compare.report.build import build_report, write_report
from ..compare.report.config import read_comparison
from ..compare.report.document import Callout, Report, Table
from ..compare.report.evidence import gather
from ..compare.report.matching import match, read_results
from ..compare.results import check_folder
from ..configs import config_names
from ..models.weights.source import open_model
from .load_flags import define_load_flags, read_load
from .parsing import ConfigFlag
from .progress import ProgressBars, stage_progress
from .terminal import plain, print_table, width

FLAGS = flags.FlagValues()
_CONFIG = ConfigFlag(FLAGS, "The comparison: a YAML file, or the name of a provided one.")
define_load_flags(FLAGS)
flags.DEFINE_multi_string(
    "results", [], "Files or folders from `bench`, as PATH or SIDE=PATH, with commas or repeated.", flag_values=FLAGS
)
flags.DEFINE_string("output_dir", "report", "The folder for the page and the CSV.", flag_values=FLAGS)
flags.DEFINE_bool("measure", False, "First measure the sides that this machine is.", flag_values=FLAGS)
flags.DEFINE_bool("compile", False, "Read memory from the platforms' compilers too, in minutes.", flag_values=FLAGS)
flags.DEFINE_string("model", None, "A hub id or a folder, instead of the comparison's model.", flag_values=FLAGS)


def main() -> None:
    if not _CONFIG.path:
        names = ", ".join(config_names("comparisons"))
        raise UserError(f"There is no comparison; add --config with a YAML file or one of {names}")
    if not FLAGS.output_dir:
        raise UserError("There is no folder for the report; add --output_dir=report")
    jax.config.update("jax_platforms", "cpu")  # Predicting needs no accelerator, and `--measure` needs it free.
    comparison = read_comparison(_CONFIG.path, FLAGS.model, read_load(FLAGS), FLAGS.engine, FLAGS.provider)
    folder = local_path(FLAGS.output_dir, "--output_dir")
    paths = [
        part for given in FLAGS.results for part in ([given] if Path(given).exists() else given.split(",")) if part
    ]
    found, source = read_results(paths, comparison), open_model(comparison.model)
    matched = match(comparison, found)
    check_folder(folder)
    if FLAGS.measure:
        from ..compare.report.measuring import measure_sides

        matched = match(comparison, [*found, *measure_sides(comparison, folder / "results", stage_progress)])
    report = build_report(gather(comparison, source, matched, FLAGS.compile, ProgressBars()))
    written = write_report(report, folder)
    _show(report)
    print(f"\nWrote {' and '.join(map(str, written))}")


def _show(report: Report) -> None:
    verdict = report.verdict
    _say(report.title, "", *verdict.opening, "", *verdict.sentences, f"{verdict.sureness}. {verdict.reason}")
    _say(*(f"- {caution}" for caution in verdict.cautions))
    for block in (block for section in report.sections for block in section.blocks):
        if isinstance(block, Callout):
            _say("", block.title, *(f"- {line}" for line in block.lines))
        elif isinstance(block, Table) and block.brief:
            _say("", block.title)
            _show_table(block)
        elif isinstance(block, Table) and block.lead:
            _say("", f"{block.title}. {block.lead}")


def _say(*paragraphs: str) -> None:
    for paragraph in paragraphs:
        print(textwrap.fill(plain(paragraph), width(), subsequent_indent="  " * paragraph.startswith("- ")))


def _show_table(table: Table) -> None:
    headers = [name for name in table.headers if name in table.brief]
    rows = [[*(str(row.get(name, "")) for name in headers), ", ".join(table.marks(row))] for row in table.rows]
    numeric = [index for index, name in enumerate(headers) if table.is_numeric(name)]
    print_table([*headers, "Kind"], rows, min(numeric, default=len(headers)))
