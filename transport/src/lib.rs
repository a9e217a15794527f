//! Links and ring collectives.
