# Sourced by the other scripts. `prepare_venv EXTRA...` creates or updates .venv with those extras.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

# Prints the path of interpreter $2, as resolved in directory $1, if it is Python 3.12 or later.
resolve_python() (
  cd "$1" && "$2" -c 'import sys; sys.exit(1) if sys.version_info < (3, 12) else print(sys.executable)'
) 2>/dev/null

# Prints the path of .venv's interpreter, else the one in .python-version, else any supported one.
find_python() {
  local name
  for name in "$root/.venv/bin/python" "python$(<"$root/.python-version")"; do
    resolve_python "$root" "$name" && return
  done
  # Inside the checkout, pyenv's shims follow .python-version even if that version is not installed.
  for name in python3 python3.{15,14,13,12}; do
    resolve_python / "$name" && return
  done
  echo "error: kvbaton needs Python 3.12 or later; install it as python3" >&2
  return 1
}

prepare_venv() {
  local python
  python=$(find_python) && "$python" "$root/scripts/make_venv.py" "$@"
}
