//! Integration tests of override policies: admission, and the examples.

mod admission;
mod examples;
