"""List the public names of the checkout in the working directory, with their arguments. One name a line."""

import ast
import importlib
import inspect
from pathlib import Path


def modules_of(root):
    paths = [*root.glob("train_*.py"), *root.glob("common/**/*.py"), *root.glob("recipes/**/*.py")]
    for path in sorted(paths):
        yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), path


def names_defined_in(body):
    """Yields each public name with its statement. Imported names are not the module's own."""
    for statement in body:
        if isinstance(statement, ast.If):
            yield from names_defined_in(statement.orelse or statement.body)
        names = []
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = [statement.name]
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for target in targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                names += [part.id for part in parts if isinstance(part, ast.Name)]
        yield from ((name, statement) for name in names if not name.startswith("_"))


def arguments_of(value):
    """As in a `def`, without types, and with `...` for each default. Empty for what is not called."""
    if not (inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__")):
        return ""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):  # an exception class, or a cached property
        return ""
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def main():
    for module_name, path in modules_of(Path.cwd()):
        module = importlib.import_module(module_name)
        print(f"{module_name}:")
        for name, statement in names_defined_in(ast.parse(path.read_text()).body):
            if not hasattr(module, name):  # set only when the file runs as a script
                continue
            value = getattr(module, name)
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            print(f"{module_name}:{name}{arguments_of(value) if is_definition else ''}")
            for member, line in names_defined_in(statement.body if isinstance(statement, ast.ClassDef) else []):
                if isinstance(line, ast.FunctionDef):
                    print(f"{module_name}:{name}.{member}{arguments_of(getattr(value, member))}")
                elif hasattr(value, member) and member not in getattr(value, "__annotations__", {}):
                    print(f"{module_name}:{name}.{member}")  # fields are among the class's own arguments


if __name__ == "__main__":
    main()
