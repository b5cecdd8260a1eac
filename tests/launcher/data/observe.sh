#!/bin/bash
# Prints what a job can tell about its surroundings, which must be the same in a guest.
printf '<%s>\n' "$@"
env -0 | grep -zv '^TEESCHED_PLATFORM=' | sort -z
id
pwd -P
uname -n
umask
ulimit -a
sha256sum
seq 100000
echo 'to stderr' >&2
echo "$TMPDIR" >"$TMPDIR/written" && cat "$TMPDIR/written"
rm -f made link fifo && echo data >made && ln -s made link && stat -Lc '%U %a %s' link
mkfifo fifo && { echo through a FIFO >fifo & cat fifo; }
diff <(echo a) <(echo a) && flock made echo locked
/usr/bin/python3 -S - <<'PYTHON'
import mmap, tempfile
with tempfile.TemporaryFile(buffering=0) as unnamed:
    unnamed.write(b"abcdef")
    with mmap.mmap(unnamed.fileno(), 0) as mapped:
        mapped[:3] = b"XYZ"
    unnamed.seek(0)
    print(unnamed.read())
PYTHON
exit 42
