//! Merges the hooks of a render with `.Release.IsUpgrade` into those of an installation, so that one
//! output serves both the members that install and those that upgrade.

use serde_json::Value;

use crate::api::object::{ObjectExt, set_metadata_entry};

/// The annotation that lists a hook's events.
pub(crate) const HOOK_ANNOTATION: &str = "helm.sh/hook";
const NAME_SUFFIX: &str = "-upgrade";
/// A Job's name must be a valid label value.
const MAX_NAME_LENGTH: usize = 63;

/// The objects of one run of helm for an installation, and of one for an upgrade.
#[derive(Default)]
pub(crate) struct OperationRenders {
    pub(crate) install: Vec<Value>,
    /// `None` if the chart does not read the operation, or rejects an upgrade.
    pub(crate) upgrade: Option<Vec<Value>>,
}

fn is_upgrade_event(event: &str) -> bool {
    event.ends_with("-upgrade") || event.ends_with("-rollback")
}

fn list_events(object: &Value) -> Vec<String> {
    let events = object.get_annotation(HOOK_ANNOTATION).unwrap_or_default();
    let events = events.split(',').map(|event| event.trim().to_lowercase());
    events.filter(|event| !event.is_empty()).collect()
}

fn is_hook(object: &&Value) -> bool {
    object.get_annotation(HOOK_ANNOTATION).is_some()
}

fn format_identity(object: &Value) -> String {
    object.to_key().to_string()
}

fn find_hook<'a>(objects: &'a [Value], identity: &str) -> Option<&'a Value> {
    (objects.iter().filter(is_hook)).find(|hook| format_identity(hook) == identity)
}

impl OperationRenders {
    /// The hook Jobs and Pods whose spec depends on the operation. `other` is a second render of
    /// the same input: a hook with a generated value differs between any two.
    pub(crate) fn list_split_hooks(&self, other: &Self) -> Vec<String> {
        let (Some(upgrade), Some(other_upgrade)) = (&self.upgrade, &other.upgrade) else {
            return Vec::new();
        };
        let depends_on_operation = |identity: &String| {
            let [install, other_install, upgrade, other_upgrade] =
                [&self.install, &other.install, upgrade, other_upgrade]
                    .map(|objects| find_hook(objects, identity).map(|hook| &hook["spec"]));
            install == other_install
                && upgrade == other_upgrade
                && upgrade.is_some_and(|spec| install != Some(spec))
        };
        (self.install.iter().filter(is_hook))
            .filter(|hook| hook.is_group_kind("batch", "Job") || hook.is_group_kind("", "Pod"))
            .map(format_identity)
            .filter(depends_on_operation)
            .collect()
    }

    /// The objects of the installation, whose upgrade and rollback hooks are those of the upgrade.
    /// Each of `split_hooks` becomes two hooks.
    pub(crate) fn merge_hooks(self, split_hooks: &[String]) -> Vec<Value> {
        let mut objects = self.install;
        let Some(upgrade) = self.upgrade else {
            return objects;
        };
        let mut added_hooks = Vec::new();
        for hook in upgrade.iter().filter(is_hook) {
            let identity = format_identity(hook);
            let mut events = list_events(hook);
            let mut hook = hook.clone();
            if split_hooks.contains(&identity) {
                events.retain(|event| is_upgrade_event(event));
                let prefix = hook
                    .name()
                    .chars()
                    .take(MAX_NAME_LENGTH - NAME_SUFFIX.len());
                let name = prefix.collect::<String>() + NAME_SUFFIX;
                hook["metadata"]["name"] = name.into();
            } else if objects
                .iter()
                .any(|object| format_identity(object) == identity)
            {
                continue;
            } else {
                events.retain(|event| !event.ends_with("-install"));
            }
            // A deletion hook with a generated name would otherwise run twice.
            if events.iter().any(|event| is_upgrade_event(event)) {
                set_metadata_entry(&mut hook, "annotations", HOOK_ANNOTATION, events.join(","));
                added_hooks.push(hook);
            }
        }
        for object in objects.iter_mut().filter(|object| is_hook(&&**object)) {
            let identity = format_identity(object);
            let counterpart =
                find_hook(&upgrade, &identity).filter(|_| !split_hooks.contains(&identity));
            let install_events = list_events(object);
            let upgrade_events = counterpart.map(list_events).unwrap_or_default();
            if install_events != upgrade_events {
                let events: Vec<_> = (install_events.into_iter())
                    .filter(|event| !is_upgrade_event(event))
                    .chain((upgrade_events.into_iter()).filter(|event| is_upgrade_event(event)))
                    .collect();
                set_metadata_entry(object, "annotations", HOOK_ANNOTATION, events.join(","));
            }
        }
        objects.extend(added_hooks);
        objects
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_job(name: &str, events: &str, command: &str) -> Value {
        let metadata = json!({"name": name, "annotations": {HOOK_ANNOTATION: events}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": command})
    }

    /// `password` stands for a generated value.
    fn render_operations(passwords: [&str; 2]) -> OperationRenders {
        let both = "pre-install,pre-upgrade";
        OperationRenders {
            install: vec![
                build_job("same", "pre-upgrade, pre-install", "a"),
                build_job("event", "post-install", "a"),
                build_job("command", both, "init"),
                build_job("generated", both, passwords[0]),
                build_job("seed", both, "a"),
            ],
            upgrade: Some(vec![
                build_job("same", "pre-upgrade, pre-install", "a"),
                build_job("event", "pre-upgrade", "a"),
                build_job("command", both, "migrate"),
                build_job("generated", both, passwords[1]),
                build_job("backup", both, "a"),
            ]),
        }
    }

    #[test]
    fn each_event_gets_hooks_of_its_operation() {
        let renders = render_operations(["p1", "p2"]);
        let split_hooks = renders.list_split_hooks(&render_operations(["p3", "p4"]));
        assert_eq!(
            renders.merge_hooks(&split_hooks),
            [
                build_job("same", "pre-upgrade, pre-install", "a"),
                build_job("event", "post-install,pre-upgrade", "a"),
                build_job("command", "pre-install", "init"),
                build_job("generated", "pre-install,pre-upgrade", "p1"),
                build_job("seed", "pre-install", "a"),
                build_job("command-upgrade", "pre-upgrade", "migrate"),
                build_job("backup", "pre-upgrade", "a"),
            ]
        );
    }
}
