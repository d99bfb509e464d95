//! Plans outside the event loop, panics, and the order of work after a start.

use super::super::jobs::JobError;
use super::super::template_store::ChangeScope;
use super::*;
use crate::api::cluster::ClusterStatus;
use crate::database::render::DatabaseCatalog;
use crate::runtime::queue::QueuePriority;

/// A ConfigMap that is too large to be planned in the event loop.
fn build_large_config_map(name: &str, character: &str) -> Value {
    build_config_map(name, &character.repeat(200 << 10))
}

impl HubFixture {
    fn take_jobs(&mut self) -> Vec<Job> {
        take_effects!(self, HubEffect::RunJob(job) => job)
    }

    fn complete_job(&mut self, job: Job) {
        self.send_event((job.run)());
    }

    fn fail_plan_job(&mut self, job: Job, error: JobError) {
        let HubEvent::PlanComputed(mut result) = (job.run)() else {
            panic!("expected a plan");
        };
        result.output = Err(error);
        self.send_event(HubEvent::PlanComputed(result));
    }

    /// Creates the large ConfigMap `large`, and returns the job of its first plan.
    fn start_plan_job(&mut self) -> Job {
        self.apply_object(build_large_config_map("large", "a"));
        self.complete_metadata_list();
        expect_one(self.take_jobs())
    }

    fn take_last_idle_state(&mut self) -> Option<bool> {
        take_effects!(self, HubEffect::SetIdle(is_idle) => is_idle).pop()
    }
}

#[test]
fn edit_is_dispatched_while_plan_job_runs() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    let job = hub.start_plan_job();
    hub.apply_object(build_config_map("settings", "v2"));
    assert_eq!(expect_one(hub.take_works()).template.name(), "settings");
    assert_eq!(hub.take_last_idle_state(), Some(false));

    hub.complete_job(job);
    let write = expect_one(hub.take_binding_writes());
    hub.complete_binding_write(write);
    assert_eq!(expect_one(hub.take_works()).template.name(), "large");
    assert_eq!(hub.take_last_idle_state(), Some(true));
    hub.advance_clock(Duration::from_mins(1));
    assert!(!hub.state.cache.templates.has_deferred_plans(""));
}

#[test]
fn plan_job_result_is_discarded_if_an_input_changed() {
    let edits = [
        build_large_config_map("large", "b"),
        build_override_policy("large"),
    ];
    for edit in edits {
        let mut hub = HubFixture::new_leader();
        let job = hub.start_plan_job();
        hub.apply_object(edit);
        assert!(hub.take_jobs().is_empty());
        hub.complete_job(job);
        assert!(hub.take_binding_writes().is_empty());
        let job = expect_one(hub.take_jobs());
        hub.complete_job(job);
        expect_one(hub.take_binding_writes());
    }
}

#[test]
fn plan_job_that_exceeds_its_quota_is_repeated_as_long_job() {
    let mut hub = HubFixture::new_leader();
    let job = hub.start_plan_job();
    assert_eq!(job.class, CostClass::Short);
    hub.fail_plan_job(job, JobError::QuotaExceeded);
    assert_eq!(expect_one(hub.take_jobs()).class, CostClass::Long);
}

#[test]
fn plan_that_exceeds_inline_quota_becomes_job() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.environment.inline_cpu_quota = Duration::ZERO;
    hub.apply_object(build_override_policy("settings"));
    assert!(hub.take_works().is_empty());
    let job = expect_one(hub.take_jobs());
    hub.complete_job(job);
    for write in hub.take_binding_writes() {
        hub.complete_binding_write(write);
    }
    expect_one(hub.take_works());
}

#[test]
fn panic_in_plan_suspends_only_that_template_until_its_next_edit() {
    let mut hub = HubFixture::new_leader();
    let job = hub.start_plan_job();
    hub.complete_job(job);
    let write = expect_one(hub.take_binding_writes());
    hub.complete_binding_write(write);
    hub.take_works();

    hub.apply_object(build_large_config_map("large", "b"));
    let job = expect_one(hub.take_jobs());
    hub.fail_plan_job(job, JobError::Panicked);
    assert_eq!(hub.take_warning_reasons(), ["PlanFailed"]);
    let is_suspended = |work: &Arc<Work>| work.items.iter().all(|item| !item.is_apply());
    assert!(hub.take_works().iter().all(is_suspended));
    assert!(hub.take_binding_writes().is_empty());
    assert!(!hub.state.cache.templates.has_deferred_plans(""));
    hub.propagate_config_map("settings");

    hub.apply_object(build_config_map("large", "v2"));
    for job in hub.take_jobs() {
        hub.complete_job(job);
    }
    assert!(!is_suspended(&expect_one(hub.take_works())));
}

#[test]
fn status_job_result_is_written_only_for_the_current_template() {
    let mut hub = HubFixture::new_leader();
    let job = hub.start_plan_job();
    hub.complete_job(job);
    let write = expect_one(hub.take_binding_writes());
    hub.complete_binding_write(write);
    let work = expect_one(hub.take_works());
    hub.report_work_applied(&work);
    hub.advance_millis(100);
    let job = expect_one(hub.take_jobs());

    // Only the resource version changes.
    hub.apply_object(build_large_config_map("large", "a"));
    hub.complete_job(job);
    assert!(hub.take_status_writes().is_empty());
    hub.advance_millis(100);
    let job = expect_one(hub.take_jobs());
    hub.complete_job(job);
    expect_one(hub.take_status_writes());
}

#[test]
fn database_plan_job_is_repeated_if_it_read_an_untracked_input() {
    let mut hub = HubFixture::new_leader();
    let spec = json!({"spec": {"topology": "a".repeat(200 << 10)}});
    hub.apply_object(build_object(api::DATABASE, "shop", "orders", spec));
    for resource in DatabaseCatalog::KINDS {
        if resource != api::DATABASE {
            hub.send_empty_list(build_template_watch_key(resource));
        }
    }
    hub.complete_metadata_list();
    for _ in 0..2 {
        let HubEvent::PlanComputed(mut result) = (expect_one(hub.take_jobs()).run)() else {
            panic!("expected a plan");
        };
        let plan = &mut result.output.as_mut().unwrap().as_mut().unwrap().plan;
        let input_key = api::CONFIG_MAP.build_key("shop", "scripts");
        plan.expansion.input_keys.insert(input_key);
        hub.send_event(HubEvent::PlanComputed(result));
    }
    assert!(hub.take_jobs().is_empty());
}

#[test]
fn member_restarts_after_panic_with_its_work() {
    let mut hub = HubFixture::new_leader();
    let work = hub.propagate_config_map("settings");
    hub.environment.effects.clear();
    let report_status = |hub: &mut HubFixture| {
        let statuses = vec![("eu".into(), ClusterStatus::default())];
        hub.send_event(HubEvent::ClusterStatusesReceived(statuses));
    };

    hub.send_event(HubEvent::MemberPanicked("eu".into()));
    expect_one(take_effects!(hub, HubEffect::DisconnectMember(name) => name));
    let patch = expect_one(take_effects!(hub, HubEffect::PatchCluster(patch) => patch));
    let ClusterChange::Status(status) = patch.change else {
        panic!("expected a status patch");
    };
    assert_eq!(status["conditions"][0]["status"], "False");
    assert_eq!(status["conditions"][0]["reason"], "ControllerRestarting");
    // The stopped controller's last status can still be in the channel.
    report_status(&mut hub);
    assert_eq!(hub.state.count_restarting_members(), 1);
    assert!(take_effects!(hub, HubEffect::ConnectMember(_) => ()).is_empty());

    hub.environment.effects.clear();
    hub.advance_millis(100);
    let restart_effects: Vec<_> = (hub.environment.effects.iter())
        .filter_map(|effect| match effect {
            HubEffect::SetIdle(true) => Some("idle"),
            HubEffect::SetIdle(false) => Some("busy"),
            HubEffect::ConnectMember(_) => Some("connect"),
            HubEffect::SetWork { .. } => Some("work"),
            _ => None,
        })
        .collect();
    assert_eq!(restart_effects, ["busy", "connect", "work", "idle"]);
    let new_work = expect_one(hub.take_works());
    assert!(new_work.items == work.items && new_work.serial > work.serial);
    assert_eq!(hub.state.count_restarting_members(), 1);
    report_status(&mut hub);
    assert_eq!(hub.state.count_restarting_members(), 0);
}

#[test]
fn resync_of_large_fleet_waits_for_first_edit_until_timeout() {
    let mut hub = HubFixture::new_leader();
    for index in 0..49 {
        let cluster = build_cluster(&format!("member-{index}"));
        hub.state.cache.context.insert_object(&cluster).unwrap();
    }
    for name in ["edited", "unchanged"] {
        let write = hub.start_propagation(name);
        hub.complete_binding_write(write);
    }
    let unchanged_key = api::CONFIG_MAP.build_key("shop", "unchanged");
    let is_resync_pending = |hub: &HubFixture| {
        let state = hub.state.cache.templates.get(&unchanged_key);
        state.unwrap().phase().is_outdated()
    };
    hub.state.resync_delay = ResyncDelay::NotStarted;
    hub.state.cache.templates.enqueue_template(
        &unchanged_key,
        ChangeScope::Content,
        QueuePriority::Normal,
    );
    hub.take_works();

    hub.apply_object(build_config_map("edited", "v2"));
    expect_one(hub.take_works());
    hub.advance_millis(149);
    assert!(is_resync_pending(&hub));
    hub.advance_millis(1);
    assert!(!is_resync_pending(&hub));
}
