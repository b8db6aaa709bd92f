# The main jobs, offline. The dump and the two "device" files are synthetic.
set -eu
show() { printf '\n$ %s\n' "$*"; "$@"; }

# A model with a bug in its loader.
show python broken_model.py dump
show davsim verify dump --html model.html || test $? = 1

# A kernel that lays a weight out wrongly.
show python make_inputs.py
show davsim preprocess linear.npy --quantize --axes nk -o linear.trace
show davsim extract linear.trace weight -o weight.bin
show python fake_device.py weight.bin 96 72
show davsim compare linear.trace outWeight=good.bin
show davsim compare linear.trace outWeight=faulty.bin --html report.html || test $? = 1
show davsim locate linear.trace outWeight --index 17,35
show davsim replay linear.trace
printf '\nThe pictures are in model.html and report.html, in %s\n' "$(pwd)"
