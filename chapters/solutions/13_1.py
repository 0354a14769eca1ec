step, mlps, activation = 600, 360, 30
rest = step - mlps
gains = {
    "faster MLP": step / (rest + mlps / 1.2),
    "free activation": step / (step - activation),
    "needed": mlps / (step / 1.5 - rest),
}
