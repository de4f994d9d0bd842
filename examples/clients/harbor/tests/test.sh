#!/bin/bash
if [ "$(xargs </app/sorted.txt)" = "2 10 33" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
