"""How video frames and latent frames are laid out in time."""

FPS = 16
FRAMES_PER_LATENT = 4
LATENTS_PER_SECOND = FPS // FRAMES_PER_LATENT
