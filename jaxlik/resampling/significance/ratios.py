permute_ratio = simulate_ratio = None
