//! Divided Jobs, omitted clusters, and templates whose replica count is removed.

use super::*;
use crate::harness::{assert_stays_true, get_eu_member, get_us_member};

const POD_TEMPLATE: &str =
    "template: {spec: {restartPolicy: Never, containers: [{name: app, image: 'batch:1'}]}}";
const JOB_COUNT_FIELDS: &[&str] = &["parallelism", "completions"];
const EU_PLACEMENT: &str = "clusterAffinity: {clusterNames: [eu]}, replicaScheduling: {}";
const OMIT_US_RULE: &str = "targetCluster: {clusterNames: [us]}, omit: true";

fn build_job(uid: &str, spec: &str) -> Value {
    build_object(
        "batch/v1/Job",
        "shop",
        "batch",
        &format!("metadata: {{uid: {uid}}}, spec: {{{spec}, {POD_TEMPLATE}}}"),
    )
}

fn build_deployment(namespace: &str, spec: &str) -> Value {
    let pod = "metadata: {labels: {app: web}}, spec: {containers: [{name: app, image: 'web:1'}]}";
    let spec =
        format!("spec: {{selector: {{matchLabels: {{app: web}}}}, template: {{{pod}}}, {spec}}}");
    build_object("apps/v1/Deployment", namespace, "web", &spec)
}

fn start_job() -> (Value, OfflinePlanner) {
    let job = build_job("first", "parallelism: 2, completions: 6");
    let mut planner = OfflinePlanner::new(&job, DIVIDED_PLACEMENT);
    assert_eq!(
        planner.describe_spec_fields(JOB_COUNT_FIELDS),
        "eu=1/3 us=1/3"
    );
    (job, planner)
}

#[test]
fn divided_job_retains_distribution_after_placement_change() {
    let (job, _) = start_job();
    let tainted = build_cluster("us", "spec: {taints: [{key: down, effect: NoExecute}]}");
    for change in [
        build_propagation_policy(&job, EU_PLACEMENT),
        build_propagation_policy(&job, ""),
        tainted,
        build_cluster("ap", ""),
    ] {
        let (_, mut planner) = start_job();
        planner.insert_object(change.clone()).get_binding()["spec"]["rescheduleTriggeredAt"] =
            "2030-01-01T00:00:00Z".into();
        assert_eq!(
            planner.describe_spec_fields(JOB_COUNT_FIELDS),
            "eu=1/3 us=1/3",
            "{change}"
        );
        let plan = planner.plan_template();
        assert_eq!(
            (
                plan.scheduled.reason.as_str(),
                plan.binding.unwrap().pending_removals.len()
            ),
            ("JobStarted", 0)
        );
    }
}

#[test]
fn parallelism_edit_preserves_completion_distribution() {
    let (_, mut planner) = start_job();
    for (parallelism, expected) in [
        (5, "eu=3/3 us=2/3"),
        (1, "eu=1/3 us=1/3"),
        (0, "eu=0/3 us=0/3"),
    ] {
        planner.insert_object(build_job(
            "first",
            &format!("parallelism: {parallelism}, completions: 6"),
        ));
        assert_eq!(planner.describe_spec_fields(JOB_COUNT_FIELDS), expected);
    }
}

#[test]
fn divided_job_retains_unjoined_or_omitted_target_cluster() {
    let (job, mut planner) = start_job();
    planner.objects.remove(&build_cluster("us", "").to_key());
    assert_eq!(planner.describe_spec_fields(JOB_COUNT_FIELDS), "eu=1/3");
    let plan = planner.plan_template();
    assert_eq!(
        (
            plan.scheduled.is_true(),
            plan.binding.unwrap().list_target_clusters()
        ),
        (false, vec!["eu", "us"])
    );

    let (_, mut planner) = start_job();
    assert_eq!(
        planner
            .insert_object(build_override_policy(&job, OMIT_US_RULE))
            .describe_spec_fields(JOB_COUNT_FIELDS),
        "eu=1/3 us=suspended"
    );
    assert_eq!(
        planner
            .plan_template()
            .binding
            .unwrap()
            .list_target_clusters(),
        ["eu", "us"]
    );
}

#[test]
fn recreated_job_is_rescheduled() {
    let (job, mut planner) = start_job();
    planner.insert_object(build_propagation_policy(
        &job,
        "clusterAffinity: {clusterNames: [ap]}, replicaScheduling: {}",
    ));
    planner.insert_object(build_job("second", "parallelism: 2, completions: 6"));
    for _ in 0..2 {
        assert_eq!(
            planner.describe_spec_fields(JOB_COUNT_FIELDS),
            "eu=suspended us=suspended"
        );
    }
    assert_eq!(
        planner
            .insert_object(build_propagation_policy(&job, EU_PLACEMENT))
            .describe_spec_fields(JOB_COUNT_FIELDS),
        "eu=2/6"
    );
}

#[test]
fn duplicated_job_is_not_divided_after_start() {
    let job = build_job("first", "parallelism: 2, completions: 6");
    let mut planner = OfflinePlanner::new(&job, "clusterAffinity: {clusterNames: [eu]}");
    planner.plan_template();
    assert_eq!(
        planner
            .insert_object(build_propagation_policy(&job, DIVIDED_PLACEMENT))
            .describe_spec_fields(JOB_COUNT_FIELDS),
        "eu=2/6"
    );
}

#[test]
fn indexed_job_runs_undivided_on_one_cluster() {
    let spec = "completionMode: Indexed, parallelism: 2, completions: 4";
    let job = build_job("first", spec);
    let mut planner = OfflinePlanner::new(&job, DIVIDED_PLACEMENT);
    assert!(
        planner
            .run_command(&["lint"])
            .contains("an Indexed Job cannot be divided")
    );
    let initial_counts = planner.describe_spec_fields(JOB_COUNT_FIELDS);
    assert!(
        ["eu=2/4", "us=2/4"].contains(&initial_counts.as_str()),
        "{initial_counts}"
    );
    let other_placement = format!(
        "clusterAffinity: {{exclude: [{}]}}, {DIVIDED_PLACEMENT}",
        &initial_counts[..2]
    );
    assert_eq!(
        planner
            .insert_object(build_propagation_policy(&job, &other_placement))
            .describe_spec_fields(JOB_COUNT_FIELDS),
        initial_counts
    );

    let cron_job = build_object(
        "batch/v1/CronJob",
        "shop",
        "batch",
        &format!("spec: {{jobTemplate: {{spec: {{{spec}, {POD_TEMPLATE}}}}}}}"),
    );
    let mut planner = OfflinePlanner::new(&cron_job, DIVIDED_PLACEMENT);
    assert_eq!(planner.render_manifest()["spec"], cron_job["spec"]);
    let hooks = "spec: {target: {apiVersion: batch/v1, kind: CronJob}, customizations: {replicaResource: \
                 {luaScript: 'function GetReplicas(object) return 2 end'}}}";
    planner.insert_object(build_object(
        "config.karmada.io/v1alpha1/ResourceInterpreterCustomization",
        "",
        "cron",
        hooks,
    ));
    let plan = planner.plan_template();
    assert_eq!(plan.binding.unwrap().clusters.len(), 1);
    assert_eq!(
        plan.groups[0].manifests()[0].parse_object()["spec"],
        cron_job["spec"]
    );
}

#[test]
fn division_reassigns_replicas_of_omitted_cluster() {
    let deployment = build_deployment("shop", "replicas: 6");
    let mut planner = OfflinePlanner::new(&deployment, DIVIDED_PLACEMENT);
    assert_eq!(
        planner
            .insert_object(build_cluster("ap", ""))
            .describe_spec_fields(&["replicas"]),
        "ap=2 eu=2 us=2"
    );
    planner.insert_object(build_override_policy(&deployment, OMIT_US_RULE));
    assert_eq!(planner.describe_spec_fields(&["replicas"]), "ap=3 eu=3");
    assert_eq!(planner.run_command(&["lint", "--strict"]), "");
    let explanation = planner.run_command(&["explain", "deployment/web", "-n", "shop"]);
    assert!(
        explanation.contains("omitted by OverridePolicy shop/web"),
        "{explanation}"
    );

    planner.insert_object(build_override_policy(&deployment, "omit: true"));
    assert_eq!(
        planner.describe_spec_fields(&["replicas"]),
        "ap=omitted eu=omitted"
    );
    assert!(
        planner
            .run_command(&["lint"])
            .contains("replicas do not run")
    );

    let job = build_job("first", "parallelism: 2, completions: 6");
    assert_eq!(
        OfflinePlanner::new(&job, DIVIDED_PLACEMENT)
            .insert_object(build_override_policy(&job, OMIT_US_RULE))
            .describe_spec_fields(JOB_COUNT_FIELDS),
        "eu=2/6"
    );
}

#[test]
fn omit_rule_applies_and_reports_spread_constraint_violation() {
    let deployment = build_deployment("shop", "replicas: 6");
    let spread = format!(
        "spreadConstraints: [{{spreadByField: cluster, minGroups: 2, maxGroups: 2}}], {DIVIDED_PLACEMENT}"
    );
    let mut planner = OfflinePlanner::new(&deployment, &spread);
    planner.plan_template();
    assert_eq!(
        planner
            .insert_object(build_override_policy(&deployment, OMIT_US_RULE))
            .describe_spec_fields(&["replicas"]),
        "eu=3 us=omitted"
    );
    assert!(
        planner
            .plan_template()
            .scheduled
            .message
            .starts_with("an omit rule excludes us")
    );
}

#[test]
fn member_objects_are_unchanged_after_job_placement_edit_or_replicas_removal() {
    let namespace = HUB.create_namespace("division");
    let placement = format!("clusterAffinity: {{clusterNames: [eu, us]}}, {DIVIDED_PLACEMENT}");
    let spec = format!("spec: {{parallelism: 2, completions: 6, {POD_TEMPLATE}}}");
    let job = build_object("batch/v1/Job", &namespace, "batch", &spec);
    let deployment = build_deployment(&namespace, "replicas: 6");
    let wait_until_applied = || {
        HUB.run_pennant(&[
            "wait",
            "--for",
            "applied",
            "--timeout",
            "90s",
            "-n",
            &namespace,
        ])
        .expect_success()
    };
    for template in [&job, &deployment] {
        HUB.apply_objects(vec![
            build_propagation_policy(template, &placement),
            template.clone(),
        ]);
    }
    wait_until_applied();
    let get_member_objects = || {
        [get_eu_member(), get_us_member()].map(|member| {
            let job = member.get_object("Job", &namespace, "batch").unwrap();
            (
                job["spec"]["completions"].clone(),
                member.get_object("Deployment", &namespace, "web").unwrap(),
            )
        })
    };
    let member_objects = get_member_objects();
    assert!(
        member_objects.iter().all(
            |(completions, deployment)| completions == 3 && deployment["spec"]["replicas"] == 3
        )
    );

    HUB.apply_objects(build_propagation_policy(&job, EU_PLACEMENT));
    assert_eq!(
        HUB.apply_objects(build_deployment(&namespace, ""))["spec"]["replicas"],
        1
    );
    wait_until_applied();
    assert_stays_true("the member objects are unchanged", || {
        get_member_objects() == member_objects
    });

    HUB.apply_objects(build_deployment(&namespace, "replicas: 2"));
    get_eu_member().wait_for_object("Deployment", &namespace, "web", |member_object| {
        member_object["spec"]["replicas"] == 1
    });
}
