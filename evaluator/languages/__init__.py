"""The kernel languages that the evaluator knows. To add one, write a file like its neighbours and list it here."""

from evaluator.languages import cpp, cuda, cute, gluon, helion, tilelang, triton
from evaluator.languages.language import Language, Signs

__all__ = ["LANGUAGES", "NO_KERNEL", "Language", "Signs", "languages_in", "needs_gpu"]

# A source that shows several is labelled by the first. Helion and Gluon come before Triton, which they import.
LANGUAGES: dict[str, Language] = {
    module.LANGUAGE.name: module.LANGUAGE for module in (cuda, cute, tilelang, helion, gluon, triton, cpp)
}
NO_KERNEL = "torch"  # the label of a candidate that only calls PyTorch


def languages_in(signs: Signs) -> list[Language]:
    return [language for language in LANGUAGES.values() if language.is_used(signs)]


def needs_gpu(name: str) -> bool:
    return name in LANGUAGES and LANGUAGES[name].on_gpu
