//! Pure functions for managed databases: manifest rendering, and decisions for one replica group.

pub mod render;
pub mod replication;
