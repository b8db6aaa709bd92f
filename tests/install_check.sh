#!/bin/sh
# Installs davsim from a wheel and from a git URL, and runs the main job with each.
set -eu
checkout=$(pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/wheel"
"$work/wheel/bin/pip" wheel -q --no-deps -w "$work/dist" "$checkout"
"$work/wheel/bin/pip" install -q "$work"/dist/davsim-*.whl
"${PYTHON:-python3}" -m venv "$work/git"
"$work/git/bin/pip" install -q "git+file://$checkout"

for source in wheel git; do
    cp -r docs/examples "$work/$source/examples"
    (
        cd "$work/$source/examples"
        export PATH="$work/$source/bin:$PATH" XDG_CACHE_HOME="$work/$source/cache"
        for package in davsim davsim_ops; do test -f ../lib/python*/site-packages/$package/py.typed; done
        sh demo.sh >/dev/null
        home=$(davsim acl-home)
        g++ tcg_preprocess.cpp -I"$home/include" -L"$home/lib64" -lopapi_math -lascendcl -lnnopbase
        DAVSIM_TRACE=cpp.trace ./a.out >/dev/null
        davsim replay cpp.trace
    )
    echo "installed from $source: ok"
done
