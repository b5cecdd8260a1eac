#!/bin/bash
# Appends as job scripts do. The output must be the same in a guest.
for writer in 1 2 3 4; do
    for line in $(seq 25); do echo "$writer $line" >>shared; done &
done
wait
sort -u shared | wc -l
mkdir -p below && cd below && ln -s ../shared pointer || exit
echo linked >>pointer && echo whole path >>"$PWD/../shared" && tail -n 2 ../shared
(umask 077 && echo '#!/bin/sh' >>script) && stat -c '%U %a' script
chmod u+x script && echo 'echo ran' >>script && ./script
: >secret && chmod 200 secret && echo unreadable >>secret && stat -c %s secret
mkfifo fifo && { echo through a FIFO >>fifo & cat fifo; }
echo own stream >>/dev/stdout
echo 1000 >>/proc/self/oom_score_adj && cat /proc/self/oom_score_adj
chmod 400 secret && { echo refused >>secret || echo missing >>absent/file; } 2>&1 | grep -c 'line'
/usr/bin/python3 -S - <<'PYTHON'
import mmap
with open("mapped", "w+b", 0) as file, open("mapped", "ab", 0) as early:
    early.write(b"abc")
    with mmap.mmap(file.fileno(), 0) as mapped, open("mapped", "ab", 0) as late:
        late.write(b"def")
        mapped[:1] = b"A"
        mapped.flush()
print(open("mapped", "rb").read())
PYTHON

exec 3>>../held
echo first >&3
echo waiting
read -r
echo third >&3
