//! Control loops. They watch, queue and send requests; the decisions are in `propagation` and `database`.

pub mod agent;
pub(crate) mod database;
pub(crate) mod federation;
pub(crate) mod gateway;
pub(crate) mod hub;
pub mod member;
pub(crate) mod webhook;
