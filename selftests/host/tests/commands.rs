// SPDX-License-Identifier: GPL-2.0

//! The command language.

use crate::{
    cmd::{
        cycle::keys::{Cycle, Order},
        table::{Command, Work},
    },
    cmd::{
        help,
        table::{parse, requested_format, Topic},
    },
    ib::types::Object,
    ledger::account::Account,
    parse::Input,
    report::Format,
    run::keys::Common,
    seeded::for_seeds,
    util::{error::DetailedError, random::Random, text::Named},
};
use kernel::{alloc::failing, prelude::*};

/// Returns the commands, with their line numbers, of a file that is given `writes` and closed.
pub(crate) fn written<'a>(
    writes: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<(usize, Command)>, DetailedError> {
    let (mut input, mut commands) = (Input::default(), Vec::new());
    for write in writes {
        commands.extend(parse(&input.feed(write)?)?);
    }
    commands.extend(parse(&input.finish())?);
    Ok(commands)
}

/// Returns the one command in `text`.
#[track_caller]
pub(crate) fn accepted(text: impl AsRef<[u8]>) -> Command {
    match written([text.as_ref()]).as_deref() {
        Ok(&[(_, command)]) => command,
        Ok(commands) => panic!("not one command: {commands:?}"),
        Err(error) => panic!("{}: {error}", text.as_ref().escape_ascii()),
    }
}

/// Returns why `text` is a bad command.
#[track_caller]
pub(crate) fn refused(text: impl AsRef<[u8]>) -> String {
    let Err(error) = written([text.as_ref()]) else {
        panic!("{} is accepted", text.as_ref().escape_ascii());
    };
    assert_eq!(error.errno, EINVAL);
    error.to_string()
}

#[track_caller]
fn cycle(text: &str) -> (Common, Cycle) {
    match accepted(text) {
        Command::Run(common, Work::Cycle(cycle)) => (common, cycle),
        other => panic!("not a cycle: {other:?}"),
    }
}

/// Returns the items that follow `lead` in an error.
fn listed(error: &str, lead: &str) -> Vec<String> {
    let list = error.rsplit_once(lead).unwrap().1;
    list.split(", ").map(String::from).collect()
}

fn commands() -> Vec<String> {
    listed(&refused("?"), "choose from ")
}

fn keys(command: &str) -> Vec<String> {
    listed(&refused(format!("{command} ?=1")), " takes ")
}

/// Returns what an error says that `key` takes.
fn takes(command: &str, key: &str) -> String {
    let error = refused(format!("{command} {key}="));
    error.split_once("VALUE is ").unwrap().1.into()
}

fn range(takes: &str) -> Option<(u64, u64)> {
    let time = || {
        takes
            .strip_suffix(" seconds")?
            .rsplit_once(" of ")
            .map(|(_, range)| range)
    };
    let range = takes.strip_prefix("a whole number from ").or_else(time)?;
    let (min, max) = range.split_once(" to ")?;
    min.parse().ok().zip(max.parse().ok())
}

/// Returns a value that fits the description in `takes`.
fn value(takes: &str, random: &mut Random) -> String {
    if let Some((min, max)) = range(takes) {
        let between = random.between(min, max);
        random.pick(&[min, between, max]).to_string()
    } else if let Some(number) = takes.strip_prefix("all, or ") {
        let number = value(number, random);
        random.pick(&["all", &number]).into()
    } else if takes.starts_with("yes or no") {
        random.pick(&["1", "0", "yes", "off"]).into()
    } else if takes.starts_with("one or more of ") {
        random.pick(&listed(takes, "one or more of "))
    } else if takes.starts_with("one of ") {
        random.pick(&listed(takes, "one of "))
    } else if let Some(names) = takes.strip_prefix("all, none or a list of ") {
        let names: Vec<_> = names.split(", ").collect();
        let two = [random.pick(&names), random.pick(&names)].join(",");
        random.pick(&["all", "none", &two]).into()
    } else if takes.contains("address") {
        random.pick(&["192.0.2.1", "2001:db8::1"]).into()
    } else {
        random.pick(&["rxe0", "MLX5_0", "all", "a=b", "é"]).into()
    }
}

/// Returns a `cycle` with some of the keys that go with its object.
fn any_cycle(random: &mut Random) -> String {
    let keys = keys("cycle");
    let mut line = format!("cycle obj={}", random.pick(Object::ALL));
    for _ in 0..random.below(12) {
        let key = random.pick(&keys);
        let longer = format!("{line} {key}={}", value(&takes("cycle", &key), random));
        match written([longer.as_bytes()]).map_err(|error| error.to_string()) {
            Ok(_) => line = longer,
            Err(error) => assert!(
                error.contains("twice") || error.contains("means nothing"),
                "{error}"
            ),
        }
    }
    line
}

#[test]
fn one_is_a_cycle_with_the_documented_defaults() {
    assert_eq!(accepted("1\n"), accepted("cycle"));
    let (common, work) = cycle("1");
    assert_eq!((work.object, work.order), (Object::Cq, Order::Fifo));
    assert_eq!((work.count, work.rounds, work.threads), (None, None, 1));
    assert_eq!(work.conn_params.retry, 6);
    assert_eq!((common.dev, common.mem, common.seed), (None, None, None));
    assert!(Account::ALL
        .iter()
        .all(|&account| common.accounts.has(account)));
}

#[test]
fn text_is_taken_as_people_type_and_save_it() {
    let (_, work) = cycle("cycle obj=qp count=8");
    assert_eq!((work.object, work.count), (Object::Qp, Some(8)));
    for text in [
        &b"CYCLE Obj=QP COUNT=8\n"[..],
        b" \tcycle\tobj=qp   count=8\t \n",
        b"\n\n# cycle obj=pd\ncycle obj=qp count=8 # count=9\n\n",
        b"cycle obj=qp count=8# caf\xe9 in Latin-1",
        b"\r\ncycle obj=qp count=8\r\n",
        b"# one\rcycle obj=qp count=8\r",
        b"\xef\xbb\xbfcycle obj=qp count=8",
        b"\xef\xbb\xbf# saved by Notepad\r\ncycle obj=qp count=8\r\n",
        b"cycle\xc2\xa0obj=qp count=8",
        b"cycle count='8' obj=\"qp\"",
        b"cycle qp count=8",
        b"cycle obj = qp count =8",
        b"cycle obj= qp count = '8' ;",
        b"; cycle --obj=qp --count=8;; # stop; stop",
        b"cycle object=qp,qp count=8 force=no",
    ] {
        assert_eq!(accepted(text), accepted("cycle obj=qp count=8"));
    }
}

#[test]
fn the_name_of_a_device_keeps_its_case() {
    let name = |text| cycle(text).0.dev.unwrap();
    assert_eq!(name("cycle DEV=Rxe0").to_string(), "Rxe0");
    assert!(name("cycle dev=ALL").is_all() && !name("cycle dev=all0").is_all());
}

#[test]
fn account_takes_a_list() {
    let accounts = cycle("cycle account=Memory,restrack").0.accounts;
    let on = Account::ALL
        .iter()
        .filter(|&&account| accounts.has(account));
    assert!(on.eq(&[Account::Memory, Account::Restrack]));
    assert!(cycle("cycle account=none").0.accounts.is_empty());
}

#[test]
fn numbers_have_several_forms() {
    let seed = |word: &str| cycle(&format!("cycle seed={word}")).0.seed.unwrap();
    for word in [
        "4096", "04096", "4k", "4K", "4KB", "4KiB", "0x1000", "0X1000", "4,096", "4_096",
    ] {
        assert_eq!(seed(word), 4096, "{word}");
    }
    assert_eq!(["3m", "3G", "3t"].map(seed), [3 << 20, 3 << 30, 3 << 40]);
    assert_eq!(["0x1b", "0xffffffffffffffff"].map(seed), [27, u64::MAX]);

    let wrong = "-1 1.5k 4,96 40,96 0,500 4096,000 4, ,4 4,+96 +4 1e3 k 0x 0x1k 4kk 4é ４ 0x+1 0x10000000000000000 16777216t";
    for word in wrong.split(' ') {
        let error = refused(format!("cycle seed={word}"));
        assert!(error.contains(&format!("seed={word}: ")), "{error}");
    }
}

#[test]
fn a_cq_is_given_as_its_driver_logs_it() {
    let cq = |word: &str| match accepted(format!("watch cq={word}")) {
        Command::Run(_, Work::Watch(watch)) => watch.cq.unwrap(),
        other => panic!("{other:?}"),
    };
    let words = ["0", "100", "000100", "0x100", "10008a", "4294967295"];
    assert_eq!(words.map(cq), [0, 100, 256, 256, 0x10_008a, u32::MAX]);
    for word in ["-1", "+1", "0x", "0x+1", "4k", "4294967296"] {
        assert!(refused(format!("watch cq={word}")).contains("as logged"));
    }
}

#[test]
fn an_error_names_the_line_the_word_and_what_would_do() {
    for (line, word, remedy) in [
        ("cycel", "'cycel'", "choose from cycle, "),
        ("cycle cuont=1", "'cuont=1'", "takes obj, count, "),
        ("cycle obj=qq", "obj=qq", "one or more of cq, qp, pd, "),
        ("cycle threads=0", "threads=0", "from 1 to 1024"),
        ("cycle count 8", "'count'", "write count=VALUE"),
        ("cycle count= rounds=8", "'count'", "write count=VALUE"),
        ("obj=qp", "'obj=qp' has no command", "choose from cycle, "),
        ("cycle dev='rxe0", "dev='rxe0", "not closed"),
        ("cycle all", "'all' is ambiguous", "obj=all or account=all"),
        (
            "check wear",
            "'wear' is ambiguous",
            "only=wear or skip=wear",
        ),
        ("cycle cq qp", "obj", "twice"),
        ("cycle obj=qp send_wr=8 max_send_wr=9", "send_wr", "twice"),
        ("bw size=128,256", "size=128,256", "a list is not taken"),
        (
            "cycle count=100,200",
            "count=100,200",
            "a list is not taken",
        ),
        ("cycle timeout=500ms", "timeout=500ms", "1000000 seconds"),
        ("cycle settle=1h", "settle=1h", "1000 seconds"),
        ("cycle force=maybe", "force=maybe", "yes or no"),
        ("cycle obj=pd,mr cqe=4", "obj=pd,mr", "it is for obj=cq, "),
        (
            "limits obj=cq,mr send_wr=4",
            "obj=cq,mr",
            "it is for obj=qp",
        ),
        ("help cycel", "'cycel'", "choose from cycle, "),
        ("cycle count=1 COUNT=2", "count", "twice"),
        (
            "cycle account=memory,",
            "account=memory,",
            "list of memory,",
        ),
        ("cycle obj=conn addr=1.2.3", "addr=1.2.3", "IPv4 or IPv6"),
        ("cycle obj=pd cqe=4", "cqe", "it is for obj=cq, "),
        ("help count=1", "'count=1'", "takes command, format"),
    ] {
        let error = refused(format!("help\r\n\n# comment\r{line}\nalso bad"));
        let complete = error.contains(word) && error.contains(remedy);
        assert!(error.starts_with("line 4: ") && complete, "{error}");
    }
    assert!(refused(b"\xff\xfe1\0").contains("UTF-16"));
    assert!(refused(b"1\0\n\0").contains("UTF-16"));
}

#[test]
fn an_error_is_short_however_long_the_word() {
    for start in ["", "cycle ", "cycle count=", "cycle dev="] {
        assert!(refused(format!("{start}{}", "é".repeat(20_000))).len() < 1000);
    }
}

#[test]
fn the_range_that_an_error_states_is_the_range_that_is_taken() {
    for key in keys("cycle") {
        let takes = takes("cycle", &key);
        let Some((min, max)) = range(&takes) else {
            continue;
        };
        for number in [min, max] {
            let (common, work) = cycle(&format!("cycle obj=all {key}={number}"));
            assert!(format!("{work}{common} ").contains(&format!(" {key}={number} ")));
        }
        for number in [i128::from(min) - 1, i128::from(max) + 1] {
            assert!(refused(format!("cycle obj=all {key}={number}")).ends_with(&takes));
        }
    }
}

#[test]
fn a_displayed_command_parses_back_to_the_same() {
    for_seeds(500, |random| {
        let (common, work) = cycle(&any_cycle(random));
        assert_eq!(cycle(&format!("{work}{common}")), (common, work));
    });
}

#[test]
fn a_near_miss_gets_a_suggestion() {
    for (line, meant) in [
        ("cycel", "cycle"),
        ("ping", "pingpong"),
        ("cycle cuont=1", "count"),
        ("cycle obj=qp sendwr=1", "send_wr"),
        ("cycle obj=cq,sqr", "srq"),
        ("cycle order=randon", "random"),
        ("cycle sqr", "srq"),
        ("cycle account=memroy", "memory"),
        ("help limts", "limits"),
    ] {
        let error = refused(line);
        assert!(
            error.contains(&format!("(did you mean {meant}?)")),
            "{error}"
        );
    }
    // `qq` is as near to `cq` as to `qp`.
    for line in [
        "nonsense",
        "x",
        "cycle zzz=1",
        "cycle obj=qq",
        "cycle count=x",
    ] {
        assert!(!refused(line).contains("did you mean"), "{line}");
    }
}

#[test]
fn other_spellings_mean_the_same() {
    for (typed, clean) in [
        ("cycle timeout=5m settle=30s", "cycle timeout=300 settle=30"),
        ("cycle timeout=1h30min", "cycle timeout=5400"),
        ("cycle timeout=1k", "cycle timeout=1024"),
        ("cycle count=1,000", "cycle count=1000"),
        (
            "cycle count=65,536 rounds=1,500",
            "cycle count=65536 rounds=1500",
        ),
        ("cycle force=yes", "cycle force=1"),
        ("cycle --force", "cycle force=1"),
        (
            "cycle qp ud rts send-wr=8",
            "cycle obj=qp type=ud state=rts send_wr=8",
        ),
        (
            "limits max_send_wr=8 max_inline_data=4",
            "limits send_wr=8 inline=4",
        ),
        ("check only=bad_qp", "check only=bad-qp"),
        ("cycle account=memory, dma", "cycle account=memory,dma"),
        ("pingpong srq", "pingpong srq=1"),
        ("bw write bidir=on", "bw op=write bidir=1"),
        ("--help", "help"),
        ("help 1", "help command=cycle"),
    ] {
        assert_eq!(accepted(typed), accepted(clean), "{typed}");
    }
}

#[test]
fn semicolons_and_lists_of_objects_make_several_commands() {
    let commands = |text: &str| {
        let numbered = written([text.as_bytes()]).ok().unwrap().into_iter();
        numbered.map(|(_, command)| command).collect::<Vec<_>>()
    };
    for (typed, lines) in [
        (
            "devices;cycle count=8; help",
            "devices\ncycle count=8\nhelp",
        ),
        (
            "cycle cq, qp count=8",
            "cycle count=8\ncycle obj=qp count=8",
        ),
        (
            "cycle obj=qp, pd send_wr=8 rts",
            "cycle obj=qp send_wr=8 state=rts\ncycle obj=pd",
        ),
        (
            "limits obj=mr,qp pages=4 ud",
            "limits obj=qp type=ud\nlimits pages=4",
        ),
    ] {
        assert_eq!(commands(typed), commands(lines), "{typed}");
        assert!(commands(typed).len() > 1);
    }
}

#[test]
fn quotes_keep_any_character_in_a_name() {
    for name in ["a;b", "a#b", "a b", "a,", "a' b", "'a", "a\" ;"] {
        let quote = if name.contains("' ") { '"' } else { '\'' };
        let (common, work) = cycle(&format!("cycle dev={quote}{name}{quote} count=8"));
        assert_eq!(common.dev.unwrap().to_string(), name);
        assert_eq!(cycle(&format!("{work}{common}")), (common, work));
    }
}

/// Returns the words of the help, each with one space around it.
fn help_words(topic: Topic) -> String {
    let text = help::text(topic).unwrap();
    assert!(text.lines().all(|line| line.len() <= 76), "{text}");
    format!(
        " {} ",
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    )
}

#[test]
fn help_names_every_command_and_key() {
    assert!(commands().len() >= 4);
    for command in commands() {
        let Command::Help(topic) = accepted(format!("help {command}")) else {
            panic!("no help on {command}");
        };
        assert!(help_words(Topic::Overview).contains(&format!(" {command} ")));
        for key in keys(&command) {
            for help in [topic, Topic::All].map(help_words) {
                assert!(help.contains(&format!(" {key} ")), "{key}");
                assert!(help.contains(&takes(&command, &key)), "{key}");
            }
        }
    }
}

#[test]
fn help_alone_fits_two_screens() {
    assert!(help::text(Topic::Overview).unwrap().lines().count() <= 42);
}

#[test]
fn a_bad_command_can_still_ask_for_json() {
    let format = |text: &str| requested_format(&Input::default().feed(text.as_bytes()).ok()?);
    assert_eq!(format("cycel FORMAT=JSON count=x"), Some(Format::Json));
    assert_eq!(format("1 format=json\n1 format=ktap"), Some(Format::Ktap));
    assert_eq!(format("cycel; 1 --format = json"), Some(Format::Json));
    assert_eq!(format("1 format=xml # format=json"), None);
}

#[test]
fn mangled_text_is_accepted_or_refused_with_a_reason() {
    let scraps = "= ; # \" ' , \0 \r \n \t 0x k é \u{feff} \u{2028} 99999999999999999999";
    let mut scraps: Vec<_> = scraps.split(' ').map(str::as_bytes).collect();
    scraps.extend([&b" "[..], b"", b"\xff", b"\xc3"]);
    for_seeds(2000, |random| {
        let command = random.pick(&commands());
        let key = random.pick(&keys(&command));
        let value = value(&takes(&command, &key), random);
        let mut text = format!("{command} {key}={value}").into_bytes();
        for _ in 0..random.between(1, 4) {
            let start = random.below(text.len() + 1);
            let end = text.len().min(start + random.below(3));
            text.splice(start..end, random.pick(&scraps).iter().copied());
        }
        if written([&*text]).is_err() {
            assert!(refused(&text).starts_with("line "));
        }
    });
}

#[test]
fn a_lack_of_memory_never_changes_a_command() {
    let text = b"cycle obj=qp count=8 rounds=2 account=none\nhelp\ncycle seed=1";
    let expected = written([&text[..]]).ok();
    for number in 0.. {
        let (commands, failed) = failing(number..number + 1, || written([&text[..]]));
        match commands {
            Ok(commands) => assert_eq!(Some(commands), expected),
            Err(error) => assert!(failed && error.errno == ENOMEM),
        }
        if !failed {
            break;
        }
    }
}
