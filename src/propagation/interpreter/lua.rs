//! Runs user scripts in Lua 5.1. Each call has a new Lua state, a timeout and a memory limit, and
//! its CPU time counts against the enclosing render.
//!
//! This is the only decision module that reads the clock: for the timeout, and for scripts that
//! call `os.time` or `os.date`.

mod constructors;
mod convert;
mod library;
mod pattern;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mlua::chunk::ChunkMode;
use mlua::{Function, HookTriggers, Lua, LuaOptions, MultiValue, StdLib, VmState};
use serde_json::Value;

use self::convert::LuaJsonConverter;
use crate::api::budget;
use crate::api::object::{ObjectExt, truncate_text};

/// In CPU time.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// After this many consecutive timeouts in one namespace, its calls fail immediately for
/// `TIMEOUT_BACKOFF`. Otherwise the script would block for `CALL_TIMEOUT` on every object.
const MAX_CONSECUTIVE_TIMEOUTS: u32 = 3;
const TIMEOUT_BACKOFF: Duration = Duration::from_mins(1);

/// A failed call.
pub(super) enum LuaCallError {
    /// The call or its render exceeded a limit. The message contains no data.
    Limit(String),
    /// The message may quote the arguments.
    Script(String),
}

/// Measures one call, which must be within a render.
#[derive(Clone, Copy)]
struct CallTimer {
    /// The render's CPU time at which the call times out.
    deadline: Duration,
}

impl CallTimer {
    fn new() -> Self {
        Self {
            deadline: budget::get_render_cpu_time() + CALL_TIMEOUT,
        }
    }

    fn is_expired(self) -> bool {
        budget::get_render_cpu_time() >= self.deadline
    }

    fn check_timeout(self) -> mlua::Result<()> {
        check_render_cpu_time()?;
        if self.is_expired() {
            return Err(mlua::Error::runtime(format_timeout_message()));
        }
        Ok(())
    }
}

fn check_render_cpu_time() -> mlua::Result<()> {
    budget::check_cpu_time().map_err(mlua::Error::runtime)
}

fn format_timeout_message() -> String {
    format!("timed out after {}s", CALL_TIMEOUT.as_secs())
}

/// A script that defines one global function.
#[derive(Debug)]
pub(super) struct LuaScript {
    source: String,
    /// `source` with its table constructors wrapped.
    wrapped_source: String,
    function_name: &'static str,
    /// By namespace, so that one tenant's objects cannot disable the script for another's. The lock
    /// is never held during a call.
    timeouts: Mutex<HashMap<String, TimeoutStreak>>,
}

#[derive(Debug)]
struct TimeoutStreak {
    count: u32,
    last_timeout_at: Instant,
}

impl LuaScript {
    pub(super) fn new(source: &str, function_name: &'static str) -> Self {
        let wrapped_source = constructors::wrap_constructors(source);
        Self {
            source: source.to_owned(),
            wrapped_source,
            function_name,
            timeouts: Mutex::default(),
        }
    }

    pub(super) fn contains_text(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    /// Verifies that the script compiles and defines `function_name`.
    pub(super) fn validate_source(&self) -> Result<(), String> {
        let _budget = budget::fork_render();
        // `source` is compiled first, so that a syntax error quotes the unwrapped text.
        let compile_result = Lua::new_with(StdLib::NONE, LuaOptions::default()).and_then(|lua| {
            lua.set_memory_limit(MEMORY_LIMIT_BYTES)?;
            compile_chunk(&lua, &self.source).map(drop)
        });
        compile_result
            .and_then(|()| self.load_function(CallTimer::new()).map(drop))
            .map_err(|error| format_lua_error(&error))
    }

    /// Calls the function and returns its first two results. The first argument is an object.
    pub(super) fn call_function(&self, arguments: &[&Value]) -> Result<[Value; 2], LuaCallError> {
        let namespace = arguments.first().map_or("", |object| object.namespace());
        if self.is_backing_off(namespace) {
            return Err(LuaCallError::Limit(format_timeout_message()));
        }
        let _budget = budget::enter_render();
        let check_budget =
            || budget::check_cpu_time().map_err(|error| LuaCallError::Limit(error.into()));
        check_budget()?;
        let timer = CallTimer::new();
        let results = self.run_function(arguments, timer);
        // A script can catch the error of a limit with `pcall`, and return.
        check_budget()?;
        if timer.is_expired() {
            self.record_timeout(namespace);
            return Err(LuaCallError::Limit(format_timeout_message()));
        }
        self.lock_timeouts().remove(namespace);
        results.map_err(|error| match error {
            mlua::Error::MemoryError(_) => LuaCallError::Limit(format_lua_error(&error)),
            _ => LuaCallError::Script(format_lua_error(&error)),
        })
    }

    fn run_function(&self, arguments: &[&Value], timer: CallTimer) -> mlua::Result<[Value; 2]> {
        let (lua, converter, function) = self.load_function(timer)?;
        let arguments: mlua::Result<MultiValue> = arguments
            .iter()
            .map(|value| converter.encode_value(&lua, value))
            .collect();
        let (first, second) = function.call(arguments?)?;
        Ok([
            converter.decode_value(&first)?,
            converter.decode_value(&second)?,
        ])
    }

    fn lock_timeouts(&self) -> MutexGuard<'_, HashMap<String, TimeoutStreak>> {
        self.timeouts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_backing_off(&self, namespace: &str) -> bool {
        self.lock_timeouts().get(namespace).is_some_and(|streak| {
            streak.count >= MAX_CONSECUTIVE_TIMEOUTS
                && streak.last_timeout_at.elapsed() < TIMEOUT_BACKOFF
        })
    }

    fn record_timeout(&self, namespace: &str) {
        let mut timeouts = self.lock_timeouts();
        let earlier_count = timeouts.get(namespace).map_or(0, |streak| streak.count);
        // A namespace that no longer exists has no call that would remove its entry.
        timeouts.retain(|_, streak| streak.last_timeout_at.elapsed() < 2 * TIMEOUT_BACKOFF);
        let streak = TimeoutStreak {
            count: earlier_count.saturating_add(1),
            last_timeout_at: Instant::now(),
        };
        timeouts.insert(namespace.to_owned(), streak);
    }

    fn load_function(
        &self,
        deadline: CallTimer,
    ) -> mlua::Result<(Lua, LuaJsonConverter, Function)> {
        let lua = Lua::new_with(
            StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::OS,
            LuaOptions::default(),
        )?;
        let converter = LuaJsonConverter::new(&lua)?;
        let track_function = library::install_library(&lua, &converter, deadline)?;
        lua.set_memory_limit(MEMORY_LIMIT_BYTES)?;
        // With a check on each call, a loop around `pcall` also fails outside the protected call.
        let triggers = HookTriggers::new().on_calls().every_nth_instruction(100);
        lua.set_global_hook(triggers, move |_, _| {
            deadline.check_timeout().map(|()| VmState::Continue)
        })?;
        compile_chunk(&lua, &self.wrapped_source)?.call::<()>(track_function)?;
        match lua.globals().get(self.function_name)? {
            mlua::Value::Function(function) => Ok((lua, converter, function)),
            _ => Err(mlua::Error::runtime(format!(
                "does not define the function {}",
                self.function_name
            ))),
        }
    }
}

fn compile_chunk(lua: &Lua, source: &str) -> mlua::Result<Function> {
    lua.load(source)
        .set_name("=luaScript")
        .set_mode(ChunkMode::Text)
        .into_function()
}

/// Formats the root cause of `error`, without a traceback.
fn format_lua_error(error: &mlua::Error) -> String {
    let message = match error {
        mlua::Error::CallbackError { cause, .. } => return format_lua_error(cause),
        mlua::Error::MemoryError(_) => format!(
            "exceeded the memory limit of {} MiB",
            MEMORY_LIMIT_BYTES >> 20
        ),
        mlua::Error::RuntimeError(message) | mlua::Error::SyntaxError { message, .. } => {
            message.clone()
        }
        other => other.to_string(),
    };
    let cause = message
        .split("\nstack traceback:")
        .next()
        .unwrap_or_default();
    truncate_text(&cause.replacen("luaScript:", "line ", 1), 512)
}
