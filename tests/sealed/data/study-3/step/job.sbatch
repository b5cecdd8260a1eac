#!/bin/sh
#SEALED {"format":1,"manifest":"74717f1e8b68efcfe2058193735575d533967b7526aa3b923b8e71dd41d5afc8","root_mib":2,"input_mib":1,"on_disk":false,"tags_mib":0,"disks":1,"requeues":2,"expires":4952378833,"fixed":{"shape":{"tasks":null,"cpus_per_task":null,"cpus":1},"signal":null,"array":"7","shown":{}}}
#SBATCH --requeue
#SBATCH --job-name=sealed-74717f1e8b68efcf
#SBATCH --array=7
#SBATCH --tee=sealed
echo 'teesched: this job is sealed, and was not started at a level for sealed jobs; ask your administrator' >&2
exit 78
