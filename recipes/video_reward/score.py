"""Score clips: those of a CSV of pairs, of a CSV with `path` and `prompt`, or of a folder.

    python -m recipes.video_reward.score --load runs/reward --data-path clips.csv --output scores.jsonl
    torchrun --nproc-per-node 8 -m recipes.video_reward.score ...

If it is interrupted, run the same command again, on any number of devices.
"""

from dataclasses import dataclass
from pathlib import Path

from common.command_line import parse_flags
from common.data.records import read_records
from common.data.text_files import read_text
from common.distributed.job import errors_end_the_job
from common.distributed.world import World, join_world
from common.errors import BadData, UserError, describe_bad, list_problems
from recipes.shared.media_paths import media_folders
from recipes.shared.resumable_work import require_new
from recipes.video_reward.pairs import Clip, clip_of
from recipes.video_reward.scoring import ScoringFlags, scores_key, write_scores
from recipes.video_reward.table import column_key, read_table

SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif")


@dataclass
class Config(ScoringFlags):
    # --- Model and data
    prompt: str | None = None
    """For clips without one of their own. In a folder, a clip's own is in the .txt file of its name."""


def clips_in_folder(folder: Path, prompt: str | None) -> list[Clip]:
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES and path.is_file())
    if not paths:
        raise UserError(f"{folder} holds no {', '.join(SUFFIXES)} file.")
    prompt_files = {path: path.with_suffix(".txt") for path in paths}
    if prompt is None and (without_prompt := [str(path) for path in paths if not prompt_files[path].exists()]):
        heading = "these clips have no .txt file with their prompt. Write one, or give --prompt:"
        raise UserError(list_problems(heading, without_prompt))
    clips = []
    for path, prompt_file in prompt_files.items():
        clip_prompt = read_text(prompt_file).strip() if prompt_file.exists() else prompt
        clips.append(Clip(path.relative_to(folder).as_posix(), clip_prompt or ""))
    return clips


def clips_in_file(path: Path, prompt: str | None) -> list[Clip]:
    """Returns each clip once, in the file's order."""
    prompt_column = ["prompt"] if prompt is None else []
    table = read_table(path, ["path", *prompt_column], ["path_A", "path_B", *prompt_column])
    clips = []
    problems = list(table.problems)
    columns = ["path"] if "path" in map(column_key, table.columns) else ["path_A", "path_B"]
    for place, row in zip(table.places, table.rows, strict=True):
        with_prompt = row | {"prompt": row.get("prompt") or prompt or ""}
        try:
            clips += [clip_of(with_prompt, column) for column in columns]
        except UserError as error:
            problems.append(f"{place}: {error}")
    if problems:
        raise BadData(describe_bad(problems, len(table.rows) + len(table.problems)))
    return list(dict.fromkeys(clips))


def report(output: Path) -> None:
    lines = [record.value for record in read_records(output)]
    faults = [line["error"] for line in lines if "error" in line]
    if len(faults) == len(lines):
        output.unlink()
        raise UserError(list_problems("no clip could be read. Check --data-dir.", faults))
    if faults:
        print(list_problems(f"{len(faults):,} clips have no scores:", faults))
    print(f"The scores of {len(lines) - len(faults):,} clips are in {output}", flush=True)


def main(cfg: Config, world: World) -> None:
    scorer = cfg.open_scorer(world)
    if (output := cfg.output) is None:
        raise UserError("give --output.")
    require_new(output)
    if cfg.data_path.is_dir():
        clips = clips_in_folder(cfg.data_path, cfg.prompt)
        folders = [cfg.data_path]
    else:
        clips = clips_in_file(cfg.data_path, cfg.prompt)
        folders = media_folders(cfg.data_path, cfg.data_dir)
    key = world.on_main(lambda: scores_key(scorer, clips, folders, cfg))
    write_scores(scorer, clips, folders, key, output, cfg, world)
    world.on_main(lambda: report(output))


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__)
        with join_world() as world:
            main(flags, world)
