//! Times both programs beside their Python peers.
