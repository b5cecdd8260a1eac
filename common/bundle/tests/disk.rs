//! Disks and their file systems, against veritysetup and fsck.erofs.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use teesched_bundle::archive::{self, Item};
use teesched_bundle::data::Part;
use teesched_bundle::disk::{self, BLOCK_BYTES};
use tempfile::{NamedTempFile, TempDir};

fn items(tree: &Path) -> Vec<Item> {
    archive::list(Path::new(""), tree, false).map(Result::unwrap).collect()
}

#[track_caller]
fn run(command: &mut Command) {
    let done = command.output().unwrap();
    assert!(done.status.success(), "{done:?}");
}

#[test]
fn a_tree_of_any_height_is_the_one_that_veritysetup_checks() {
    for blocks in [2, 128, 129, 128 * 128, 128 * 128 + 1] {
        let (file, key) = (NamedTempFile::new().unwrap(), disk::Key::random().unwrap());
        let store = |at, bytes: &[u8]| file.as_file().write_all_at(bytes, at);
        let disk = disk::write(std::io::repeat(0), blocks, Some(&key), store).unwrap();
        let mut verify = Command::new("/sbin/veritysetup");
        verify.arg("verify").args([file.path(), file.path()]).arg(disk.hash.to_string());
        verify.args(["--no-superblock", "--salt=-", &format!("--data-blocks={blocks}")]);
        run(verify.arg(format!("--hash-offset={}", u64::from(blocks) * BLOCK_BYTES)));
        assert_eq!(file.as_file().metadata().unwrap().len(), disk.bytes());
        assert!(disk.is_in(file.as_file(), 0) && disk.is_whole_in(file.as_file()));

        // The plaintext was all zeros, so no two pieces may be alike.
        let mut stored = vec![0; blocks.min(300) as usize * BLOCK_BYTES as usize];
        file.reopen().unwrap().read_exact(&mut stored).unwrap();
        let pieces: std::collections::HashSet<_> = stored.chunks(16).collect();
        assert_eq!(pieces.len(), stored.len() / 16);
        store(5000, &[!stored[5000]]).unwrap();
        assert!(!disk.is_whole_in(&file.reopen().unwrap()));
    }
}

#[test]
fn names_contents_modes_times_and_links_come_back() {
    let (tree, copy) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let path = |name: &str| tree.path().join(name);
    fs::create_dir_all(path("many/a/empty")).unwrap();
    for number in 0..300 {
        let name =
            format!("many/{}{number} é{}", ["-", "~", "."][number % 3], "x".repeat(number % 249));
        fs::write(path(&name), name.repeat(number)).unwrap();
    }
    for size in [0, 4095, 4096, 4097, 600_000] {
        fs::write(path(&size.to_string()), (0..size).map(|n| (n % 251) as u8).collect::<Vec<_>>())
            .unwrap();
    }
    fs::set_permissions(path("4096"), PermissionsExt::from_mode(0o4750)).unwrap();
    symlink("many/../4096", path("link")).unwrap();
    let file = NamedTempFile::new().unwrap();
    Part::write(&items(tree.path()), false, file.as_file()).unwrap();

    let target = copy.path().join("top");
    let extract = format!("--extract={}", target.display());
    run(Command::new("fsck.erofs").args([&extract, "--preserve-perms"]).arg(file.path()));
    run(Command::new("diff").args(["-r", "--no-dereference"]).args([tree.path(), &target]));
    let [old, new] = [path("4096"), target.join("4096")].map(|it| it.metadata().unwrap());
    assert_eq!((new.mode() & 0o7777, new.modified().unwrap()), (0o750, old.modified().unwrap()));
}

#[test]
fn a_file_that_changes_or_a_full_disk_is_the_error() {
    let fault = |items: &[Item], to: &str| {
        let file = File::options().write(true).open(to).unwrap();
        Part::write(items, true, &file).err().unwrap().to_string()
    };
    for (before, after) in [(4096, 4097), (5000, 10), (0, 1)] {
        let tree = TempDir::new().unwrap();
        fs::write(tree.path().join("reads"), vec![0; before]).unwrap();
        let listed = items(tree.path());
        assert!(fault(&listed, "/dev/full").contains("No space left"));
        fs::write(tree.path().join("reads"), vec![0; after]).unwrap();
        assert!(fault(&listed, "/dev/null").contains("reads: it changed while it was read"));
    }
}
