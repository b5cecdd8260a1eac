# One case a line: its name, a colon, and bash that must do in an enclave what it does on the node.
# Each starts in a directory that prepare.sh has filled.
group: { /bin/echo one; /bin/echo two; } > f
loop: for i in 1 2 3; do /bin/echo line$i; done > f
exec: ( exec > f; /bin/echo first; echo second; /bin/echo third )
append: echo a >> f; /bin/echo work >> f; echo b >> f
size: : > f; /bin/echo data >> f; [ -s f ]
exists: echo x > f; rm f; [ -e f ]
made-again: echo x > f; rm f; echo y > f; stat -c %a f
shrunk: echo long-long-long > f; cp short f; echo z >> f
shared-input: { head -n1; cat; } < table
function: f() { /bin/echo f1; /bin/echo f2; }; f > f
called-script: ./helper.sh > f
xargs: printf '1\n2\n3\n' | xargs -n1 /bin/echo > f
find-exec: find src -name '*.txt' -exec cat {} \; > f; sort -o f f
python-subprocess: python3 -c 'import subprocess as s; f = open("f", "w"); [s.run(["echo", w], stdout=f) for w in "ab"]'
concurrent-appends: for p in 1 2 3; do ( for i in {1..300}; do echo $p-$i >> f; done ) & done; wait; sort -o f f
mtime: stat -c %Y input
newer: [ input -nt output ]
make: make -s
old-files: find . -type f -mtime +30 | sort
cp-onto-link: cp precious alias-of-precious
rm-r: rm -r work
links: ln -s table soft; ln table hard; echo more >> hard; stat -c '%h %F' table soft; readlink soft; [ table -ef hard ]
through-link: mv alias-of-precious moved; echo x > new; mv new work/ref; ln -sfn src work/ref; realpath -m --relative-to=. moved work/ref
times: touch -d @1000000000.5 f; touch -r f g; cp -p input h; touch -h -d @5 work/ref; stat -c %.1Y f g h work/ref
modes: umask 027; : > f; mkdir d; chmod 400 f; echo x > f; cp f g; install -m 751 table t; umask
moved-directory: cd src; mv ../src ../moved; echo x > f; basename "$(/bin/pwd)"; cat ../table
deleted-while-open: exec 3<> f; rm f; /bin/echo kept >&3; cat /dev/fd/3
own-streams: /bin/echo a > /dev/stderr; /bin/echo b > /dev/stdout | cat; { echo c; echo d > /dev/stdout; } | tac; cat /dev/stdin < short
substitution: diff <(seq 3) <(seq 4); cmp <(echo a) <(echo b); paste <(seq 2) <(cat table)
late-reader: seq 3 > >(sleep 0.2; tac > f); wait $!
here-document: cat <<< short; cat <<< "$(seq 30000)" | md5sum
fifo: mkfifo p; seq 100000 > p & tail -n1 p; wait; rm p
flock: exec 9> f; flock 9; flock -n f true; echo $?; flock -w 0.2 f true; echo $?; exec 9>&-; flock -n f true
killed-holder: mkfifo p; ( exec 9> f; flock 9; echo > p; exec sleep 60 ) & read < p; kill -9 $!; wait $! 2> /dev/null; flock -n f rm p
timeout: mkfifo p; timeout 0.5 cat p; echo $?; read -t 0.3 <> p; echo $?; rm p
broken-pipe: mkfifo p; head -c1 p & yes > p; echo $?; yes | head -n1; echo ${PIPESTATUS[0]}; rm p
file-size-limit: ulimit -f 1; trap '' XFSZ; head -c 5000 /dev/zero > f
full-device: /bin/echo x > /dev/full
large: seq 700000 > f; dd if=f of=g bs=3M status=none; dd if=f bs=3M status=none >> g; md5sum f g; rm f g
archive: tar -czf t.tgz --sort=name src work input; mkdir d; tar -C d -xzf t.tgz; stat -c %Y d/input; rm t.tgz
in-place: sed -i s/row/cell/ table; perl -pi -e s/s/t/ short; sort -o table table; truncate -s 3 precious
attributes: setfattr -n user.a -v b table && getfattr -d table
cleared-environment: env -i /bin/sh -c '{ /bin/echo a; /bin/echo b; } > f; /usr/bin/env'
static: busybox sh -c '{ busybox echo a; busybox seq 2; } > f; echo b >> f; busybox rm -r work; busybox stat -c %Y input'
static-beside-others: { echo a; busybox echo b; /bin/echo c; } > f; busybox cp precious alias-of-precious
awk: awk 'BEGIN { print "a" > "f"; fflush("f"); system("echo b >> f"); print "c" >> "g"; close("g"); system("echo d >> g"); print "e" >> "g" }'
perl: perl -e 'open F, "+>f"; syswrite F, "a"; if (!fork) { syswrite F, "b"; exit } wait; syswrite F, "c"; utime 7, 8, "f"; symlink "f", "l"; print join(" ", (stat "l")[7, 9], -l "l", glob "src/*")'
edited-module: echo 'x = 1' > m.py; touch -d @1 m.py; python3 -c 'import m; print(m.x)'; echo 'x = 2' > m.py; python3 -c 'import m; print(m.x)'; rm -r __pycache__
python-trees: python3 -c 'import shutil, os; shutil.copytree("work", "w", symlinks=True); shutil.rmtree("work"); shutil.copy2("input", "i"); print(os.stat("i").st_mtime)'
python-cases: python3 cases.py
scripts: printf '#!./helper.sh  an argument \n' > s; echo 'echo plain' > t; chmod +x s t; ./s x; ./t; ./table; ./missing; env ./src
own-name: readlink /proc/self/exe; id; uname -n; cd src; ls /proc/self/cwd/
process-ids: sleep 30 & kill $!; wait $!; echo $?; [ "$(sh -c 'echo $PPID')" != 0 ] && [ -d /proc/$$ ] && sh -c "[ \$PPID = $$ ] && kill -0 $$"; echo $?
compiler: echo 'int main(void) { return 3; }' > m.c; cc -o m m.c; ./m; echo $?; cc -static -o m m.c; ./m; echo $?; cc -no-pie -o m m.c; ./m; echo $?; rm m
