#!/bin/sh
# A table goes in through a pipe, and the labels come out through another.
set -eu

# Three groups of 100 points in the plane. They are spread without rand(), so every run is alike.
awk 'BEGIN {
    print "id,x,y"
    for (i = 0; i < 300; i++) {
        group = i % 3
        print "p" i "," group * 5 + i * 37 % 101 / 101 "," group % 2 * 5 + i * 59 % 103 / 103
    }
}' | mkcf build-kernels - --force --quiet

echo "Samples in each cluster:"
mkcf cluster -k 3 -o - --quiet | tail -n +2 | cut -f2 | sort | uniq -c

echo "New points, with the columns in another order. The second is far from every group:"
mkcf cluster -k 3 --quiet
printf 'id,y,x\nnear,5.5,5.5\nfar,90,-40\n' | mkcf predict smkcf-k3 - --quiet
