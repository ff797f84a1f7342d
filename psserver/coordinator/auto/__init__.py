"""`sync.mode: auto`: what the job measures, what each setting would cost, and which one it takes."""
