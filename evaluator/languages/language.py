"""What the evaluator must know about a kernel language."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Signs:
    """The parts of a candidate's source that give its language away."""

    imports: set[str]  # full dotted names
    strings: list[str]
    keywords: set[str | None]

    @classmethod
    def of(cls, tree: ast.Module) -> "Signs":
        nodes = list(ast.walk(tree))
        imports = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imports |= {
            f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
        }
        strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        return cls(imports, strings, {node.arg for node in nodes if isinstance(node, ast.keyword)})

    def has_import(self, package: str) -> bool:
        return any(f"{name}.".startswith(f"{package}.") for name in self.imports)

    def has_text(self, *marks: str) -> bool:
        return any(mark in text for text in self.strings for mark in marks)


@dataclass(frozen=True)
class Language:
    """How to recognise a language, what it needs, and how to tell when it is compiling.

    While a candidate compiles, its time counts against the build's limit and others may use the GPU.
    """

    name: str  # as stored in a verdict's `backend`
    title: str
    is_used: Callable[[Signs], bool]
    needs: str  # a key of `Machine.versions`: a tool, or a Python distribution
    fix: str  # what to tell a user who lacks it
    on_gpu: bool = True
    builds_at_import: bool = False  # as a rule; any language may also build in a call
    compilers: tuple[str, ...] = ()  # programs that it starts and waits for
    compile_methods: tuple[str, ...] = ()  # each as `module:Class.method` or `module.function`
    watch: Callable[[Callable[[bool], None]], None] | None = None  # for a compiler that has hooks of its own
    caches: Mapping[str, str] = field(default_factory=dict)  # environment variables, and their folders in a build
