"""Attention, recurrent layers, norms and draws in plain operations, which every transform understands."""
