from ..ops.shuffle import shuffle_scale


def e8m0_shuffle(scale):
    return shuffle_scale(scale)
