#!/bin/sh
# Fills the working directory with what the cases of lines.txt expect.
set -eu
mkdir src work reference
echo s >short
printf 'head\nrow\n' >table
printf '#!/bin/sh\n/bin/echo h1 "$@"\n/bin/echo h2\n' >helper.sh
chmod +x helper.sh
echo aaa >src/a.txt
echo bbb >src/b.txt
echo genome >reference/genome
ln -s ../reference work/ref
echo precious >precious
ln -s precious alias-of-precious
echo stale >output
echo fresh >input
touch -d 2020-01-01 output
touch -d 2021-01-01 input
printf 'output: input\n\tcp input output\n' >Makefile
cp "$(dirname "$0")/cases.py" .
