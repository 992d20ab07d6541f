# SPDX-License-Identifier: GPL-2.0-or-later

subdir('hints')
subdir('history')
subdir('mounts')
subdir('predict')
subdir('replica')
subdir('rules')
subdir('verify')
