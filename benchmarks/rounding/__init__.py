"""How large rounding is beside a narrow clip band, and what it does to learning."""
