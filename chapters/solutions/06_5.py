def tile_at(index, tile_rows, tile_cols, group):
    band, within = index // (group * tile_cols), index % (group * tile_cols)  # every earlier group is full
    height = min(group, tile_rows - band * group)
    return band * group + within % height, within // height
