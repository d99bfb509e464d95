//! One faulty object, tenant, member or link must not affect the others.

mod budgets;
mod connections;
mod member_faults;
mod restored_hub;
mod supervision;
mod watches;
