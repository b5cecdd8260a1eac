#!/bin/sh
#SEALED {"format":1,"manifest":"bc6c19a9136bb99bda421e914719dc2025ba2d98836f0e6bf79c60db3916b256","root_mib":2,"input_mib":1,"on_disk":false,"requeues":2}
#SBATCH --requeue
#SBATCH --mem=64M --time=5
#SBATCH --tee=sealed
echo 'teesched: this job is sealed, and was not started at a level for sealed jobs; ask your administrator' >&2
exit 78
