# The instructions per second, over the weights per second.
budgets = {"H200": 132 * 128 * 1.98e9 / (4.8e12 * 32 / 17), "B200": 148 * 128 * 1.98e9 / (8e12 * 32 / 17)}
