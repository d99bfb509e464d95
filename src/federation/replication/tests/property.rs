//! Seeded runs of the model, with crashes and partitions.

use std::time::Duration;

use fastrand::Rng;

use super::model::World;
use crate::api::replication::{PromotionType, ReplicationMode, ReplicationStatus};

const DEFAULT_SEED_COUNT: u64 = 100;
const STEP_COUNT: usize = 3000;

fn inject_fault(world: &mut World, rng: &mut Rng, backup: &mut ReplicationStatus) {
    let (index, ordinal, primary) = (rng.usize(..3), rng.usize(..2), world.get_primary_index());
    let has_lost_cluster = world.clusters.iter().any(|cluster| cluster.is_destroyed);
    match rng.usize(..20) {
        0 => world.clusters[index].is_cut_from_hub = true,
        1 => world.clusters[index].is_cut_from_peers = true,
        2..=4 => {
            world.clusters[primary].is_cut_from_hub = true;
            world.clusters[primary].is_cut_from_peers = true;
        }
        5 => world.clusters[index].pods[ordinal].is_down = true,
        6 | 7 => world.fail_over_locally(index),
        8 => world.restart_hub(),
        9 | 10 => world.submit_request(PromotionType::Switchover, index, false),
        11 => world.submit_request(PromotionType::Failover, index, false),
        12 if world.is_ready() && index != primary && world.get_topology().transition.is_none() => {
            world.replace_volume(index, ordinal)
        }
        13 => backup.clone_from(&world.status),
        // A restored hub must reach every member.
        14 if !has_lost_cluster => {
            world
                .clusters
                .iter_mut()
                .for_each(|cluster| cluster.is_cut_from_hub = false);
            world.status.clone_from(backup);
            world.restart_hub();
            world.store_decision();
        }
        15 if !has_lost_cluster && rng.usize(..4) == 0 => {
            world.clusters[primary].is_destroyed = true
        }
        16 => world
            .clusters
            .iter_mut()
            .for_each(|cluster| cluster.is_cut_from_peers = false),
        _ => repair_faults(world),
    }
}

fn repair_faults(world: &mut World) {
    for cluster in &mut world.clusters {
        (cluster.is_cut_from_hub, cluster.is_cut_from_peers) = (false, false);
        cluster.pods.iter_mut().for_each(|pod| pod.is_down = false);
    }
}

/// Returns the number of switchovers, and of failovers.
fn run_seed(mode: ReplicationMode, seed: u64) -> (usize, usize) {
    let mut rng = Rng::with_seed(seed);
    let mut world = World::new_converged(mode);
    let mut backup = world.status.clone();
    let (mut switchover_count, mut failover_count) = (0, 0);
    for step in 0..STEP_COUNT {
        let (index, ordinal) = (rng.usize(..3), rng.usize(..2));
        match rng.usize(..100) {
            0 => inject_fault(&mut world, &mut rng, &mut backup),
            1..=10 => {
                let topology = world.get_topology();
                let (epoch, type_) = (
                    topology.epoch,
                    topology.transition.as_ref().map(|step| step.type_),
                );
                world.now += Duration::from_millis(rng.u64(..4000));
                world.store_decision();
                match type_.filter(|_| world.get_topology().epoch > epoch) {
                    Some(PromotionType::Switchover) => switchover_count += 1,
                    Some(PromotionType::Failover) => failover_count += 1,
                    None => {}
                }
            }
            11..=25 => world.observe_member(index),
            26..=40 => world.write_record(index),
            41..=62 => world.run_patroni(index, ordinal),
            63..=84 => world.stream_wal(index, ordinal),
            85..=91 => world.append_write(index),
            _ => assert!(
                world.acknowledge_writes(index),
                "seed {seed}, step {step}: a primary lacks an acknowledged write: {:?}",
                world.status
            ),
        }
    }
    repair_faults(&mut world);
    world.run_rounds(100);
    if world.clusters.iter().all(|cluster| !cluster.is_destroyed) {
        assert!(world.is_ready(), "seed {seed}: {:?}", world.status);
        assert!(
            world.has_acknowledged_writes(world.get_primary_index()),
            "seed {seed}"
        );
    }
    (switchover_count, failover_count)
}

fn run_seeds(mode: ReplicationMode) -> (usize, usize) {
    let seed_count = std::env::var("PENNANT_REPLICATION_SEEDS")
        .map_or(DEFAULT_SEED_COUNT, |text| text.parse().unwrap());
    let counts = (0..seed_count).map(|seed| run_seed(mode, seed));
    let totals = counts.fold((0, 0), |total, count| {
        (total.0 + count.0, total.1 + count.1)
    });
    println!(
        "{mode}: {seed_count} seeds, {} switchovers, {} failovers",
        totals.0, totals.1
    );
    totals
}

#[test]
fn synchronous_mode_loses_no_acknowledged_write() {
    let (switchover_count, failover_count) = run_seeds(ReplicationMode::Synchronous);
    assert!(
        switchover_count >= 10 && failover_count >= 10,
        "{switchover_count}, {failover_count}"
    );
}

#[test]
fn asynchronous_mode_switches_over_without_loss_and_never_fails_over_unasked() {
    let (switchover_count, failover_count) = run_seeds(ReplicationMode::Asynchronous);
    assert!(switchover_count >= 10, "{switchover_count}");
    assert_eq!(failover_count, 0);
}
