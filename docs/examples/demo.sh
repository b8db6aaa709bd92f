# The main job, offline. The two "device" files are synthetic.
set -eu
show() { printf '\n$ %s\n' "$*"; "$@"; }

show python make_inputs.py
show davsim preprocess linear.npy --quantize --axes nk -o linear.trace
show davsim extract linear.trace weight -o weight.bin
show python fake_device.py weight.bin 96 72
show davsim compare linear.trace outWeight=good.bin
show davsim compare linear.trace outWeight=faulty.bin --html report.html || test $? = 1
show davsim locate linear.trace outWeight --index 17,35
show davsim replay linear.trace
printf '\nThe picture of the mismatch is in %s/report.html\n' "$(pwd)"
