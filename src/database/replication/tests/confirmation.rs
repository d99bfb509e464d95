//! Deferring disruptive results until the roles are probed again.

use super::*;
use crate::database::replication::ConfirmationDecision::{Apply, ProbeAllPods, WaitForProbes};

fn check_next_result(
    model: &mut SimulatedGroup,
    confirmation: &mut RoleConfirmation,
) -> ConfirmationDecision {
    let group = model.apply_role_labels();
    let result = reconcile_replica_group(&group, &ReplicaGroupContext::default());
    confirmation.check_result(&group, &result, &mut model.probe_results)
}

#[test]
fn confirmation_requires_new_probe_of_every_pod_for_each_disruptive_result() {
    let mut model = create_serial_group(2);
    let mut confirmation = RoleConfirmation::default();
    assert_eq!(check_next_result(&mut model, &mut confirmation), Apply);

    model.increment_revision();
    let group = model.observe_group();
    let earlier_time = model.probe_results.advance_clock();
    assert_eq!(
        check_next_result(&mut model, &mut confirmation),
        ProbeAllPods
    );

    // A probe that was already in flight does not count.
    let run_id = &group.instances[1].run_id;
    model.probe_results.record_result(
        &group,
        run_id,
        earlier_time,
        build_probe_result("follower", None),
    );
    model.record_probe_result(0, build_probe_result("leader", None));
    assert!(!confirmation.is_round_complete(&group, &model.probe_results));
    assert_eq!(
        check_next_result(&mut model, &mut confirmation),
        WaitForProbes
    );

    model.record_probe_result(1, build_probe_result("follower", None));
    assert!(confirmation.is_round_complete(&group, &model.probe_results));
    assert_eq!(check_next_result(&mut model, &mut confirmation), Apply);
    assert_eq!(
        check_next_result(&mut model, &mut confirmation),
        ProbeAllPods
    );
}

#[test]
fn confirmation_restarts_after_non_disruptive_result() {
    let mut model = create_serial_group(2);
    let mut confirmation = RoleConfirmation::default();
    model.increment_revision();
    assert_eq!(
        check_next_result(&mut model, &mut confirmation),
        ProbeAllPods
    );

    model.record_probe_result(0, Err(RoleProbeError::NoResponse));
    assert_eq!(check_next_result(&mut model, &mut confirmation), Apply);

    model.probe_all_pods();
    assert_eq!(
        check_next_result(&mut model, &mut confirmation),
        ProbeAllPods
    );
}
