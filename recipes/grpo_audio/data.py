"""The rows of several files, checked once and numbered in turn."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from common.data.faults import BadSamples
from common.data.scan import code_fingerprint, scan
from common.distributed.world import World
from common.errors import BadData, MediaError, UserError, describe_bad, group_problems
from common.files import digest
from common.flags import ReadingFlags
from common.reporting.summaries import describe_lengths
from recipes.grpo_audio.audio import RATE, read_audio, stated_length
from recipes.grpo_audio.prompts import LONGEST, SHORTEST, Prompt, PromptMaker, length_problem, without_codec_padding
from recipes.grpo_audio.questions import Question, parse_question
from recipes.grpo_audio.row_files import Records
from recipes.shared.media_paths import media_folders

HEADER_ERROR = RATE // 4  # a clip whose header puts it past a limit, or this near one, is decoded, to be sure


class RowFile(NamedTuple):
    source: str
    records: Records
    used: int  # how many of its first rows


class Measured(NamedTuple):
    prompt_tokens: int = 1
    response_tokens: int = 0
    unfit: str | None = None  # too long or too short: such a row is left out
    unreadable: str | None = None  # a fault of its audio, which a run may skip


class AudioData:
    """Making one is a collective: the ranks share the scan, which reads only headers unless it is `thorough`.

    `needs` names the field of a `Question` without which a task row is of no use.
    """

    def __init__(
        self,
        files: Sequence[RowFile],
        maker: PromptMaker,
        cfg: ReadingFlags,
        world: World,
        *,
        max_prompt_length: int,
        needs: str | None = None,
        skips_safety_rows: bool = False,
        thorough: bool = False,
    ) -> None:
        self.files, self.maker, self.data_dir = {file.source: file for file in files}, maker, cfg.data_dir
        self.fingerprint = digest([(file.source, file.records.fingerprint) for file in files])
        self.max_prompt_length, self.needs, self.thorough = max_prompt_length, needs, thorough
        self.skips_safety_rows = skips_safety_rows
        settings = [maker.vocabulary.fingerprint(), maker.before, maker.reward_format, max_prompt_length, needs]
        measured: dict[tuple[str, int], Measured] = {}
        code, problems = code_fingerprint(__file__), []
        for source, records, count in files:
            key = [records.fingerprint, source, count, settings, skips_safety_rows, code]
            measure, paths = partial(self._measure, source), partial(self._paths, source)
            found, bad = scan(records.path, count, measure, key, cfg, world, paths, thorough)
            measured |= {(source, row): Measured(*one) for row, one in enumerate(found) if one}
            problems += [f"{records.place(row)}: {problem}" for row, problem in bad.items()]

        def listed(fault: str) -> list[str]:
            return [f"{self.place_of(*row)}: {text}" for row, one in measured.items() if (text := getattr(one, fault))]

        self.unfit = listed("unfit")
        if problems:
            bad_rows = describe_bad(problems + listed("unreadable"), sum(file.used for file in files))
            raise BadData("\n".join([bad_rows, *self._skipped()]))
        # Unreadable rows keep their places, so that repairing a file does not shift the order.
        self.rows = [row for row, one in measured.items() if not one.unfit]
        self.measured = [measured[row] for row in self.rows]
        self.lengths = [one.prompt_tokens + one.response_tokens for one in self.measured]
        self.bad = BadSamples(len(measured), cfg)
        self.bad.add(
            {n: f"{self.place(n)}: {one.unreadable}" for n, one in enumerate(self.measured) if one.unreadable}, world
        )
        for source, records, _ in files:
            if set(self.samples_of(source)) <= self.bad.problems.keys():
                raise BadData(group_problems(f"{records.path} has no row left to use.", self.unfit))

    def samples_of(self, *sources: str) -> list[int]:
        return [sample for sample, (source, _) in enumerate(self.rows) if source in sources]

    def place_of(self, source: str, row: int) -> str:
        return self.files[source].records.place(row)

    def place(self, sample: int) -> str:
        return self.place_of(*self.rows[sample])

    def question(self, source: str, row: int) -> Question:
        records = self.files[source].records
        folders = media_folders(records.path, self.data_dir)
        return parse_question(records.value(row), folders, is_safety=source == "safety")

    def load(self, sample: int) -> Prompt:
        return self.maker.make(*self.rows[sample], self.question(*self.rows[sample]))

    def collate(self, loaded: list[Prompt], on_all_ranks: list[int]) -> list[Prompt]:
        """Prompts are packed only once their completions are known."""
        return loaded

    def describe(self) -> str:
        lines = []
        for source, records, _ in self.files.values():
            lengths = [self.measured[sample].prompt_tokens for sample in self.samples_of(source)]
            lines.append(f"{records.path}: {len(lengths):,} {source} rows. {describe_lengths(lengths)}")
        return "\n".join(lines + self._skipped())

    def show_sample(self) -> str:
        sample = next(n for n in range(len(self.rows)) if n not in self.bad.problems)
        prompt, decode = self.load(sample), self.maker.vocabulary.decode
        runs = [(is_audio, list(ids)) for is_audio, ids in groupby(prompt.ids, self.maker.audio_id.__eq__)]
        text = "".join(f"{decode(ids[:1])}*{len(ids)}" if is_audio else decode(ids) for is_audio, ids in runs)
        wanted = prompt.question.response if self.needs == "response" else prompt.question.solution
        return f"{self.place(sample)}, with what is wanted in [[brackets]]:\n{text}[[{wanted or 'a refusal'}]]"

    def _skipped(self) -> list[str]:
        return [group_problems(f"Skipped {len(self.unfit):,} rows that do not fit:", self.unfit)] if self.unfit else []

    def _paths(self, source: str, row: int) -> list[Path]:
        audio = self.question(source, row).audio
        return [audio] if isinstance(audio, Path) else []

    def _measure(self, source: str, row: int) -> Measured:
        measured = Measured()
        try:
            question = self.question(source, row)
            if (
                self.needs
                and not getattr(question, self.needs)
                and (self.needs, question.kind) != ("solution", "safety")
            ):
                raise UserError(f"it needs a `{self.needs}`.")
            if question.kind == "safety" and self.skips_safety_rows:
                return Measured(unfit="it is a safety row, which --safety-mixture 0 would reward for format alone")
            samples = stated_length(question.audio)
            if samples is None or samples < SHORTEST + HEADER_ERROR or samples > LONGEST - HEADER_ERROR:
                samples = len(without_codec_padding(read_audio(question.audio)))
            if unfit := length_problem(samples):
                return Measured(unfit=unfit)
            if (tokens := len(self.maker.ids(question, samples))) > self.max_prompt_length:
                return Measured(
                    unfit=f"its prompt has {tokens} tokens, past --max-prompt-length {self.max_prompt_length}"
                )
            measured = Measured(
                tokens, len(self.maker.response_ids(question.response or "")) * (self.needs == "response")
            )
            if self.thorough:
                self.maker.make(source, row, question)
        except MediaError as error:
            return measured._replace(unreadable=str(error))
        return measured
