# Sourced by the other scripts. `prepare EXTRAS` sees that .venv exists and holds the package with those extras.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
    for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "rlbuffers needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    return 1
}

prepare() {
    local extras=${1:-} python wanted
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        echo "Making .venv" >&2
        "$python" -m venv --clear "$venv"
    fi
    # Install again when the requirements or the C sources have changed, or the checkout has moved.
    local stamp=$venv/installed-${extras:-base}
    wanted=$(cd "$root" && { pwd; cat setup.cfg setup.py constraints.txt rlbuffers/native/*.[ch]; } | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted $(built)" ]; then
        echo "Installing rlbuffers${extras:+[$extras]} into .venv" >&2
        # torch goes first, by its exact version, so that no dependency pulls in another build of it.
        "$venv/bin/python" -m pip install --quiet --requirement "$root/constraints.txt" >&2
        "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" \
            --editable "$root${extras:+[$extras]}" >&2
        echo "$wanted $(built)" >"$stamp"
    fi
}

built() {
    compgen -G "$root/rlbuffers/native/_kernels*" >/dev/null && echo with-kernels || echo without-kernels
}

# `prepare_peers FILE` installs the peers that FILE lists, in environments that see .venv's packages and hold only what
# those lack. So every side runs on the same numpy, torch and gymnasium, and .venv stays as it is. A peer that does not
# install leaves pip's words in ENVIRONMENT/failed/NAME, for the results to show.
prepare_peers() {
    local site='import sysconfig; print(sysconfig.get_path("purelib"))' stamp=$venv/installed-peers
    local common wanted lines name peers arguments peer
    common=$("$venv/bin/python" -m pip list --format=freeze 2>/dev/null | grep -iE '^(numpy|torch|gymnasium)==')
    wanted=$({ echo "$root $common"; cat "$1" "$root/setup.cfg"; } | cksum)
    lines=$(grep -vE '^(#|$)' "$1")
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        rm -f "$stamp"
        for name in $(cut -d ' ' -f 1 <<<"$lines" | sort -u); do
            peers=$venv/$name
            "$venv/bin/python" -m venv --clear --without-pip "$peers"
            "$venv/bin/python" -c "$site" >"$("$peers/bin/python" -c "$site")/parent.pth"
            echo "$common" >"$peers/constraints.txt" # so that no peer pulls in another build of torch
            mkdir "$peers/failed" "$peers/installed"
        done
        echo "$wanted" >"$stamp"
    fi
    while read -r name arguments; do
        peers=$venv/$name peer=${arguments%%==*}
        [ -e "$peers/installed/$peer" ] && continue
        echo "Installing $peer into .venv/$name" >&2
        # shellcheck disable=SC2086
        if "$peers/bin/python" -m pip install --quiet --prefer-binary --no-warn-conflicts \
            --constraint "$peers/constraints.txt" $arguments </dev/null >"$peers/failed/$peer" 2>&1; then
            mv "$peers/failed/$peer" "$peers/installed/$peer"
        else
            echo "$peer did not install, and is left out: see .venv/$name/failed/$peer" >&2
        fi
    done <<<"$lines"
}
