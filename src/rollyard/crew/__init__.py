"""Episodes, tools and rewards in several processes, under one fleet. A worker that is lost loses no token."""
