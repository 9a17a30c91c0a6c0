"""`sideloop doctor --gpu`: checks and a short benchmark on random models, so that it downloads nothing."""
