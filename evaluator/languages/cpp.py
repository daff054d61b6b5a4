"""C++ for a CPU, built with the system's compiler and loaded with ctypes or `load_inline`."""

from evaluator.languages.language import Language

LANGUAGE = Language(
    name="cpp",
    title="C++",
    is_used=lambda signs: "cpp_sources" in signs.keywords or signs.has_text("#include", 'extern "C"'),
    needs="c++",
    fix="No C++ compiler was found. Install g++ (for example `apt install g++`), or set CXX.",
    on_gpu=False,
    builds_at_import=True,
    compilers=("c++", "g++", "cc", "gcc", "clang", "clang++", "ninja"),
)
