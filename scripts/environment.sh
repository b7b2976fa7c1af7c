# Sourced by scripts/gridinv and scripts/test. `prepare EXTRAS` makes .venv if it is missing,
# and installs again whenever the requirements have changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

prepare() {
    local stamp=$venv/installed-$1 wanted
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && return
    echo "Installing gridinv into $venv. This takes a few minutes, once." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet -c "$root/constraints.txt" -e "$root[$1]" >&2
    echo "$wanted" >"$stamp"
}
