# The project's own tools, so that the versions are those of `uv run`.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: uv run --extra dev ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: uv run --extra dev ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: uv run --extra dev --extra local mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: uv run --extra dev lint-imports
        language: system
        types: [python]
        pass_filenames: false
