"""Writes any conversation through a chat template, with as few repairs as keep all of its text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InvalidInputError, one_line
from ..structured_output.schemas import Json
from . import detection, probes, repairs
from .forms import HERMES, ToolCallFormat
from .renderer import Renderer, Setting
from .repairs import REPAIRS, Repair, Turns


class Fit(NamedTuple):
    """How far a conversation is rewritten."""

    repairs: Sequence[Repair] | None = None  # any list also fills in the keys that tools leave out
    calls_as_text: bool = False
    results_as_user_turns: bool = False
    has_our_guide: bool = False  # whether we list the tools, though the template could


class Template:
    """A template, the forms of its model's replies, and the repairs that it needs."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, Any], added_tokens: Collection[str]
    ) -> None:
        self.renderer = renderer = Renderer(source, named_tokens)
        self.form = detection.written_form(renderer)  # of past calls, if we can read it
        self._found_form = self.form
        if renderer.lists_tools and self.form is None:
            self._found_form = detection.named_form(renderer, added_tokens)
        self.reply_form = self._found_form or HERMES

        self.thought = detection.find_thought(renderer)
        thinking_on, thinking_off = detection.thinking_prompts(renderer)
        self.has_thinking_switch = thinking_on != thinking_off
        self.opens_thoughts = bool(
            self.thought and thinking_on.rstrip().endswith(self.thought.opening)
        )
        self._repairs = self._find_repairs()
        later_system = probes.marked(probes.conversation("suasu"))
        self.moves_system_turns = not later_system.is_in_order_in(self._try(later_system.turns))

    def write(self, turns: Turns, setting: Setting) -> tuple[str, Fit]:
        """Renders a conversation, rewritten as little as it takes for every text to be kept."""
        marked = probes.marked(turns, setting.tools, setting.documents)
        marked_setting = setting._replace(tools=marked.tools, documents=marked.documents)
        problems = []
        for fit in self._fits(turns, setting):
            try:
                text = self.write_as(turns, setting, fit)
                if marked.is_kept_in(self.write_as(marked.turns, marked_setting, fit)):
                    return text, fit
                problems.append("it leaves some of their text out")
            except Exception as error:  # a template is a program, and may raise anything
                problems.append(one_line(error))
        raise refusal(problems[0])

    def write_as(self, turns: Turns, setting: Setting, fit: Fit) -> str:
        renderer = self.renderer
        form = self.form_under(fit)
        if fit.calls_as_text:
            turns = repairs.calls_as_text(turns, form)
        if fit.results_as_user_turns:
            turns = repairs.results_as_user_turns(turns)
        elif not renderer.shows_media_in_results:
            turns = repairs.media_after_results(turns)

        instructions = []
        if setting.documents and not renderer.lists_documents:
            instructions.append(repairs.documents_text(setting.documents))
        if setting.tools and (fit.has_our_guide or not renderer.lists_tools):
            instructions.append(repairs.tool_guide(form, setting.tools))
            setting = setting._replace(tools=())
        elif fit.repairs is not None:
            setting = setting._replace(tools=list(map(_with_every_key, setting.tools)))
        if not instructions:
            return self._render(turns, setting, fit)
        return self._render_with("\n\n".join(instructions), turns, setting, fit)

    def form_under(self, fit: Fit) -> ToolCallFormat:
        """Returns the form of the calls that a prompt asks for."""
        if fit.has_our_guide or (fit.calls_as_text and not repairs.can_write(self.reply_form)):
            return HERMES
        return self.reply_form

    def effort_variables(self, effort: str | None, thinks: bool | None) -> Json:
        """Returns the variables that ask for so much reasoning, if the template takes them."""
        variables: Json = {}
        if effort is not None:
            if self.renderer.probe("u", Setting(variables={"reasoning_effort": effort})):
                variables["reasoning_effort"] = effort
            thinks = effort != "none" if thinks is None else thinks
        if thinks is not None:
            variables |= dict.fromkeys(detection.THINKING_SWITCHES, thinks)
        return variables

    def structure(self) -> str:
        """Returns all that the template is known to write. It may put a marker together."""
        renderer = self.renderer
        texts = [renderer.probe(letters) for letters in ("su", "uau", "uct")]
        texts += [renderer.probe_reasoning(repairs.REASONING_KEYS), renderer.source]
        return "\0".join([*texts, *detection.thinking_prompts(renderer)])

    def describe(self) -> str:
        """Says what was found, for the start-up summary."""
        renderer = self.renderer
        calls = f"tool calls in the form of {self.reply_form.name}"
        if self._found_form is None:
            calls += " (the template shows no form that can be read)"
        reasoning = "no reasoning markers"
        if self.thought:
            reasoning = f"reasoning from {self.thought.opening.strip()} to {self.thought.closing}"

        missing = {
            "tools": not renderer.lists_tools,
            "past calls": not renderer.writes_calls,
            "documents": not renderer.lists_documents,
        }
        subjects = [subject for subject, is_missing in missing.items() if is_missing]
        subjects += [repair.subject for repair in self._repairs]
        repaired = "conversations need no repairs"
        if subjects:
            repaired = f"conversations are repaired if they have {', '.join(subjects)}"
        return f"{calls}; {reasoning}; {repaired}"

    def _fits(self, turns: Turns, setting: Setting) -> list[Fit]:
        """Returns the ways to write a conversation, those that change the least first."""
        renderer = self.renderer
        # A template that knows nothing of tools may still print any role, as no model has seen it.
        knows_tools = renderer.lists_tools or self.form is not None
        plain = Fit(calls_as_text=True, results_as_user_turns=True)
        if not knows_tools and setting.tools:
            fits = [plain]
        elif not knows_tools:
            fits = [Fit(), plain]
        elif renderer.writes_calls or not probes.has_calls(turns):
            fits = [Fit(), Fit(calls_as_text=True), plain]
        else:
            fits = [Fit(calls_as_text=True), plain]

        fits = [each for fit in fits for each in (fit, fit._replace(repairs=self._repairs))]
        thorough = plain._replace(repairs=REPAIRS)
        return [*fits, thorough, thorough._replace(has_our_guide=True)]

    def _render(self, turns: Turns, setting: Setting, fit: Fit) -> str:
        for repair in fit.repairs or ():
            turns = repair.apply(turns)
        return self.renderer.render(turns, setting)

    def _render_with(self, instructions: str, turns: Turns, setting: Setting, fit: Fit) -> str:
        """Adds to the system text. A system turn of ours would displace the template's default."""
        if turns[0]["role"] != "system" and (start := self.renderer.default_system_prompt(setting)):
            text = self._render(turns, setting, fit)
            if text.startswith(start):
                return f"{start}\n\n{instructions}{text.removeprefix(start)}"
        return self._render(repairs.with_instructions(turns, instructions), setting, fit)

    def _try(self, turns: Turns) -> str:
        try:
            return self.renderer.render(turns, Setting())
        except Exception:  # as above
            return ""

    def _find_repairs(self) -> list[Repair]:
        needed: list[Repair] = []
        for repair in REPAIRS:
            turns = probes.conversation(repair.probe)
            if probes.has_calls(turns) and not self.renderer.writes_calls:
                continue
            if not self.renderer.keeps(turns, needed):
                needed.append(repair)
        return needed


def refusal(problem: str) -> InvalidInputError:
    return InvalidInputError(f"the chat template refused the messages: {problem}", "messages")


def _with_every_key(tool: Json) -> Json:
    function = tool["function"]
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | defaults | function}
