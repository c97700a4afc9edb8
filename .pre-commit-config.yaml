# The linters come from .venv, at the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        files: (\.py|\.md|pyproject\.toml)$
        pass_filenames: false
