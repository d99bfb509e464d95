//! Single scenarios on the model of the clusters.

mod model;
mod property;

use self::model::{AP, EU, US, World};
use crate::api::replication::ReplicationMode::{Asynchronous, Synchronous};
use crate::api::replication::{ClusterState, PromotionPhase, PromotionType};

fn isolate_cluster(world: &mut World, index: usize, is_isolated: bool) {
    world.clusters[index].is_cut_from_hub = is_isolated;
    world.clusters[index].is_cut_from_peers = is_isolated;
}

fn set_pods_down(world: &mut World, indexes: &[usize], is_down: bool) {
    for index in indexes {
        (world.clusters[*index].pods.iter_mut()).for_each(|pod| pod.is_down = is_down);
    }
}

fn assert_promotion(world: &World, phase: PromotionPhase, text: &str) {
    let promotion = world.status.promotion.as_ref().unwrap();
    assert!(
        promotion.phase == phase && promotion.message.contains(text),
        "{promotion:?}"
    );
}

fn assert_waiting(world: &World, text: &str) {
    assert_eq!(world.get_topology().epoch, 1);
    let message = &world.status.conditions[0].message;
    assert!(message.contains(text), "{message}");
}

#[test]
fn switchover_waits_for_the_last_write_of_the_demoted_primary() {
    let mut world = World::new_converged(Asynchronous);
    world.submit_request(PromotionType::Switchover, US, false);
    world.run_hub();
    world.clusters[US].is_cut_from_peers = true;
    world.run_members();
    world.run_rounds(5);
    assert_waiting(&world, "waiting for us to replay");
    world.clusters[US].is_cut_from_peers = false;
    world.run_rounds(10);
    assert_promotion(
        &world,
        PromotionPhase::Succeeded,
        "no acknowledged write was lost",
    );
    assert!(world.is_ready() && world.has_acknowledged_writes(US));
}

#[test]
fn request_for_a_deleted_database_is_not_executed() {
    let mut deleted = World::new_converged(Asynchronous);
    deleted.submit_request(PromotionType::Switchover, US, false);
    let mut world = World::new(Asynchronous);
    world.request = deleted.request;
    world.run_rounds(20);
    assert_promotion(&world, PromotionPhase::Failed, "before the hub accepted");
    assert_eq!(world.get_primary_index(), EU);
}

#[test]
fn switchover_to_a_lost_cluster_is_reverted() {
    let mut world = World::new_converged(Asynchronous);
    world.submit_request(PromotionType::Switchover, US, false);
    world.run_hub();
    isolate_cluster(&mut world, US, true);
    world.run_rounds(5);
    assert!(world.clusters[EU].pods.iter().all(|pod| !pod.is_primary));
    world.run_rounds(35);
    assert_promotion(&world, PromotionPhase::Failed, "eu remains the primary");
    assert!(world.clusters[EU].pods.iter().any(|pod| pod.is_primary));
}

#[test]
fn failover_reads_positions_only_after_the_standbys_have_detached() {
    let mut world = World::new_converged(Synchronous);
    isolate_cluster(&mut world, EU, true);
    // No member receives the hub's decisions yet.
    for _ in 0..15 {
        world.run_hub();
    }
    assert_waiting(&world, "to detach");
    world.clusters[EU].is_cut_from_peers = false;
    world.clusters[US].is_cut_from_peers = true;
    world.run_members();
    world.clusters[US].is_cut_from_peers = false;
    world.run_rounds(10);
    assert_eq!(world.get_primary_index(), AP);
    assert!(world.has_acknowledged_writes(AP));
}

#[test]
fn failover_waits_for_every_voter() {
    let mut world = World::new_converged(Synchronous);
    world.clusters[US].is_cut_from_peers = true;
    world.run_members();
    world.clusters[US].is_cut_from_peers = false;
    world.clusters[EU].is_destroyed = true;
    isolate_cluster(&mut world, AP, true);
    world.run_rounds(30);
    assert_waiting(&world, "ap is unreachable, and may have had the only copy");
    isolate_cluster(&mut world, AP, false);
    world.run_rounds(10);
    assert_promotion(&world, PromotionPhase::Succeeded, "failover from eu to ap");
}

#[test]
fn failover_waits_if_a_voter_has_lost_its_volumes() {
    let mut world = World::new_converged(Synchronous);
    world.clusters[EU].is_destroyed = true;
    world.replace_volume(AP, 1);
    world.run_rounds(30);
    assert_waiting(&world, "ap has lost or replaced a volume");
}

#[test]
fn failed_voter_is_retired_and_added_again() {
    let mut world = World::new_converged(Synchronous);
    let count_voters = |world: &World| world.get_topology().quorum.as_ref().unwrap().voters.len();
    isolate_cluster(&mut world, AP, true);
    world.run_rounds(25);
    assert_eq!(count_voters(&world), 1);
    isolate_cluster(&mut world, AP, false);
    world.run_rounds(5);
    assert_eq!(count_voters(&world), 2);
}

#[test]
fn partition_from_the_hub_alone_causes_no_failover() {
    let mut world = World::new_converged(Synchronous);
    let revision = world.get_topology().revision;
    world.clusters[EU].is_cut_from_hub = true;
    world.run_rounds(100);
    assert_eq!(world.get_topology().revision, revision);
}

#[test]
fn manual_failover_requires_consent_and_fences_the_former_primary() {
    let mut world = World::new_converged(Asynchronous);
    world.submit_request(PromotionType::Failover, US, true);
    world.run_rounds(1);
    assert_promotion(&world, PromotionPhase::Failed, "use a switchover");
    world.clusters[EU].is_cut_from_hub = true;
    set_pods_down(&mut world, &[EU], true);
    world.submit_request(PromotionType::Failover, US, false);
    world.run_rounds(1);
    assert_promotion(
        &world,
        PromotionPhase::Failed,
        "may be lost; to fail over anyway",
    );
    world.submit_request(PromotionType::Failover, US, true);
    world.run_rounds(10);
    assert_promotion(
        &world,
        PromotionPhase::Succeeded,
        "every commit on eu after",
    );
    assert_eq!(Vec::from_iter(world.get_topology().fences.keys()), ["eu"]);
    world.clusters[EU].is_cut_from_hub = false;
    set_pods_down(&mut world, &[EU], false);
    world.run_rounds(10);
    assert!(world.is_ready() && world.get_topology().fences.is_empty());
}

#[test]
fn restored_hub_adopts_the_members_record() {
    let mut world = World::new_converged(Asynchronous);
    let backup = world.status.clone();
    world.submit_request(PromotionType::Switchover, US, false);
    world.run_rounds(10);
    world.status = backup;
    world.restart_hub();
    world.run_rounds(10);
    assert_eq!(
        (world.get_primary_index(), world.get_topology().epoch),
        (US, 2)
    );
    assert_promotion(&world, PromotionPhase::Failed, "the request is for epoch 1");
}

#[test]
fn independent_data_is_replaced_only_if_named() {
    let mut world = World::new(Asynchronous);
    world.clusters[US].system_id = "7111111111".into();
    world.run_rounds(5);
    assert!(
        world
            .rejection
            .as_ref()
            .unwrap()
            .contains("independent data on us")
    );
    world.spec.replace_data = vec!["us".into()];
    world.run_rounds(20);
    assert!(world.is_ready(), "{:?}", world.status);
}

#[test]
fn added_member_with_independent_data_is_left_alone() {
    let mut world = World::new(Asynchronous);
    world.placement.remove("ap");
    world.clusters[AP].system_id = "7111111111".into();
    world.run_rounds(10);
    world.placement.insert("ap".into());
    world.run_rounds(10);
    assert_eq!(world.status.clusters[1].state, ClusterState::Conflict);
    assert_eq!(world.clusters[AP].system_id, "7111111111");
}

#[test]
fn evicted_primary_switches_over_or_waits() {
    let mut world = World::new_converged(Asynchronous);
    world.is_primary_evicted = true;
    world.clusters[EU].is_cut_from_peers = true;
    world.run_rounds(5);
    assert_waiting(&world, "the primary cannot leave eu");
    world.clusters[EU].is_cut_from_peers = false;
    world.run_rounds(2);
    world.is_primary_evicted = false;
    world.run_rounds(10);
    assert_promotion(&world, PromotionPhase::Succeeded, "switchover from eu");
}

#[test]
fn eviction_is_delayed_only_by_its_own_failed_switchover() {
    let mut world = World::new_converged(Asynchronous);
    world.submit_request(PromotionType::Switchover, EU, false);
    world.run_rounds(1);
    assert_promotion(&world, PromotionPhase::Failed, "already the primary");
    world.is_primary_evicted = true;
    world.run_hub();
    assert_promotion(&world, PromotionPhase::Running, "switchover from eu to ap");
    isolate_cluster(&mut world, AP, true);
    world.run_rounds(60);
    assert_waiting(&world, "the last switchover failed");
    world.run_rounds(90);
    assert_promotion(&world, PromotionPhase::Running, "switchover from eu to us");
}

#[test]
fn standby_whose_replica_streams_from_its_leader_is_disconnected() {
    let mut world = World::new_converged(Asynchronous);
    world.clusters[AP].is_cut_from_peers = true;
    world.run_rounds(2);
    assert_eq!(world.status.clusters[1].state, ClusterState::Disconnected);
}

#[test]
fn restart_of_a_stopped_database_fails_over_only_if_the_primary_stays_down() {
    for (is_primary_down, expected_epoch) in [(false, 1), (true, 2)] {
        let mut world = World::new_converged(Synchronous);
        set_pods_down(&mut world, &[EU, US, AP], true);
        world.run_rounds(60);
        set_pods_down(&mut world, &[US, AP], false);
        world.run_rounds(10);
        set_pods_down(&mut world, &[EU], is_primary_down);
        world.run_rounds(20);
        assert_eq!(world.get_topology().epoch, expected_epoch);
    }
}

#[test]
fn primary_whose_commits_wait_for_a_standby_is_not_ready() {
    let mut world = World::new_converged(Synchronous);
    world.placement.retain(|name| name == "eu");
    world.clusters[US].is_destroyed = true;
    world.clusters[AP].is_destroyed = true;
    world.run_rounds(5);
    assert_waiting(&world, "eu: commits wait until a synchronous standby");
    world.spec.mode = Asynchronous;
    world.run_rounds(2);
    assert!(world.is_ready(), "{:?}", world.status);
}

#[test]
fn data_is_not_replaced_with_that_of_an_empty_primary() {
    let mut world = World::new(Asynchronous);
    world.spec.initial_primary = "us".into();
    world.spec.replace_data = vec!["eu".into()];
    world.run_rounds(5);
    let rejection = world.rejection.unwrap();
    assert!(
        rejection.contains("us has no data, and eu has"),
        "{rejection}"
    );
}
